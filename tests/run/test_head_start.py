import subprocess
import sys
import threading

import pytest
import torch

from splatlab.config.schema import Accelerator, RunConfig, TrainerConfig
from splatlab.run import head_start
from splatlab.run.head_start import meanwhile, start_cuda


def test_a_start_runs_beside_the_block_and_leaves_its_error_to_the_run():
    both = threading.Barrier(2, timeout=60)

    def start():
        both.wait()
        raise RuntimeError

    with meanwhile(start):
        both.wait()


@pytest.mark.parametrize("options", [{"accelerator": Accelerator.cpu}, {"devices": 2}])
def test_only_a_run_that_will_use_the_first_gpu_starts_it(monkeypatch, options):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(head_start, "primary_context", pytest.fail)
    start_cuda(RunConfig(trainer=TrainerConfig(**options)))


@pytest.mark.gpu
def test_cuda_starts_without_importing_what_lightning_does():
    """Two threads that import the same modules at once may see them half built."""
    code = """
import sys, torch
from splatlab.config.loader import compose
from splatlab.run.head_start import start_cuda
start_cuda(compose(["recipe=fast"]))
assert torch.cuda.is_initialized()
assert not {"lightning", "torch._dynamo", "sympy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
