"""NVIDIA's driver, and whether it and the GPU are recent enough for splatlab's kernels."""

from functools import cache
from types import ModuleType

import torch

from splatlab.errors import SplatlabError, require

OLDEST_GPU = (7, 5)  # NVRTC 13 compiles for nothing older
OLDEST_DRIVER = (12, 4)  # the first with `cuFuncGetParamInfo`


@cache
def driver() -> ModuleType:
    """The CUDA driver API. It is imported late, because macOS has no cuda-bindings."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise SplatlabError(
            f"cuda-bindings does not import ({error}). Run `pip install cuda-bindings`."
        ) from error
    return driver


def require_usable_gpu(device: torch.device) -> None:
    """Refuse a GPU or a driver that would fail at the first kernel. The CPU always passes."""
    if device.type == "cuda":
        require_recent_driver()
        require_recent_gpu(device)


def require_recent_driver() -> tuple[int, int]:
    """Returns the newest CUDA version that the driver supports."""
    remedy = "Install NVIDIA's driver. A container also needs `--gpus all`."
    try:
        status, number = driver().cuDriverGetVersion()
    except RuntimeError as error:
        raise SplatlabError(f"NVIDIA's driver is not found. {remedy}") from error
    if status:
        raise SplatlabError(f"NVIDIA's driver answers {status.name}. {remedy}")
    major, minor = number // 1000, number % 1000 // 10
    supports = f"NVIDIA's driver supports CUDA {major}.{minor}"
    require(
        (major, minor) >= OLDEST_DRIVER,
        "{}, but splatlab needs {}.{}. Update the driver.".format(supports, *OLDEST_DRIVER),
    )
    require(
        major >= int((torch.version.cuda or "0").split(".")[0]),
        f"{supports}, but torch needs {torch.version.cuda}. Update the driver, or install a torch "
        f"that is built for CUDA {major}.",
    )
    return major, minor


def require_recent_gpu(device: torch.device) -> None:
    gpu = torch.cuda.get_device_properties(device)
    require(
        (gpu.major, gpu.minor) >= OLDEST_GPU,
        f"The {gpu.name} has compute capability {gpu.major}.{gpu.minor}, and splatlab needs "
        f"{OLDEST_GPU[0]}.{OLDEST_GPU[1]} (a T4 or an RTX 20 series) or later. Use a newer GPU, or "
        "trainer.accelerator=cpu.",
    )
