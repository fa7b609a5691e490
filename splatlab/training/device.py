"""The device that a run works on."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from splatlab.config.schema import Accelerator
from splatlab.errors import require
from splatlab.ops.gpu import require_usable_gpu


def choose_device(accelerator: Accelerator) -> torch.device:
    if accelerator is not Accelerator.cpu and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        require_usable_gpu(device)
        return device
    require(
        accelerator in (Accelerator.auto, Accelerator.cpu),
        f"trainer.accelerator={accelerator.name} needs a CUDA GPU, and torch finds none. "
        "`splatlab doctor` says what is missing.",
    )
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@contextmanager
def fresh_gpu(device: torch.device) -> Iterator[None]:
    """Jobs of a sweep share a process: each starts with its own peak, and leaves no memory held."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        _release_memory()
        torch.cuda.reset_peak_memory_stats(device)
    try:
        yield
    except Exception as error:
        link: BaseException | None = error  # Hydra keeps it, and its frames would keep the splats
        while link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise
    finally:
        if on_gpu:
            _release_memory()
            torch.cuda.set_per_process_memory_fraction(1.0, device)


def _release_memory() -> None:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # they would count towards the next job's peak
    torch.cuda.empty_cache()


def claim_budget(device: torch.device, budget_gib: float | None) -> int:
    """The bytes that this run may use. A given budget also becomes torch's hard limit."""
    free, total = torch.cuda.mem_get_info(device)
    available = free + torch.cuda.memory_reserved(device)
    wanted = total if budget_gib is None else min(int(budget_gib * 2**30), total)
    torch.cuda.set_per_process_memory_fraction(wanted / total, device)
    return min(wanted, available)
