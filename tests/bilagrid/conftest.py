import pytest
import torch

from splatlab.ops.bilagrid import library


@pytest.fixture
def on_kernels(kernel_device, monkeypatch):
    """A device on which the public functions launch kernels, emulated or real."""
    if kernel_device.type == "cpu":
        monkeypatch.setattr(library, "uses_kernels", lambda grids: grids.dtype == torch.float32)
    return kernel_device


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
