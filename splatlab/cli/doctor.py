"""`splatlab doctor`: what this machine has and lacks for GPU training. It uses no network."""

import netrc
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import torch
from cuda.bindings import driver

from splatlab.errors import SplatlabError
from splatlab.nerf.nerfacc_build import nerfacc_status
from splatlab.ops.compiler import compile_cubin, nvrtc_version
from splatlab.ops.view_directions import PoseGradient, view_directions
from splatlab.splats.gsplat_build import gsplat_status

_OLDEST_CARD = (7, 5)


class _Finding(NamedTuple):
    present: bool
    detail: str
    fix: str = ""


def run() -> int:
    """Print the findings. Returns the exit status: 0 if GPU training can start, else 1."""
    needed = {"torch": _torch, "driver": _driver, "card": _card, "NVRTC": _nvrtc, "gsplat": _gsplat}
    missing = [name for name, check in needed.items() if not _report(name, check, "MISSING")]
    _report("nerfacc", _nerfacc, "optional")
    _report("wandb", _wandb, "optional")
    if missing:
        print(f"\nNot ready for GPU training: {', '.join(missing)}. Training on the CPU works.")
        return 1
    print("\nReady for GPU training.")
    return 0


def wandb_logged_in() -> bool:
    """Whether wandb would find a key. Nothing checks that the key is valid."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        entry = netrc.netrc(Path(os.environ.get("NETRC", "~/.netrc")).expanduser()).hosts.get(host)
    except (OSError, ValueError, netrc.NetrcParseError):
        return False
    return bool(entry and entry[2])


def _report(name: str, check: Callable[[], _Finding], if_absent: str) -> bool:
    finding = check()
    print(f"{'ok' if finding.present else if_absent:9}{name:8}{finding.detail}")
    if not finding.present and finding.fix:
        print(f"{'':17}{finding.fix}")
    return finding.present


def _torch() -> _Finding:
    if torch.version.cuda is None:
        fix = "Install a CUDA build: see https://pytorch.org/get-started/locally/"
        return _Finding(False, f"{torch.__version__} is not built for CUDA", fix)
    return _Finding(True, f"{torch.__version__}, built for CUDA {torch.version.cuda}")


def _driver() -> _Finding:
    fix = "Install or update NVIDIA's driver. A container also needs `--gpus all`."
    try:
        status, version = driver.cuDriverGetVersion()
    except RuntimeError:
        return _Finding(False, "NVIDIA's driver library is not found", fix)
    if status:
        return _Finding(False, f"the driver answers {status.name}", fix)
    detail = f"supports CUDA {version // 1000}.{version % 1000 // 10}"
    if torch.version.cuda and version // 1000 < int(torch.version.cuda.split(".")[0]):
        fix = "Update the driver, or install a torch that is built for its CUDA."
        return _Finding(False, f"{detail}, but torch needs {torch.version.cuda}", fix)
    return _Finding(True, detail)


def _card() -> _Finding:
    if not torch.cuda.is_available():
        fix = "Mend torch and the driver first, then check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        return _Finding(False, "torch sees no CUDA device", fix)
    try:
        card = torch.cuda.get_device_properties()
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        fix = "Check that the card is free, and that this build of torch supports it."
        return _Finding(False, f"torch cannot use the card: {str(error).splitlines()[0]}", fix)
    detail = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"
    fix = "Use a card of compute capability {}.{} or later.".format(*_OLDEST_CARD)
    return _Finding((card.major, card.minor) >= _OLDEST_CARD, detail, fix)


def _nvrtc() -> _Finding:
    try:
        version = "{}.{}".format(*nvrtc_version())
    except SplatlabError as error:
        return _Finding(False, str(error))
    fix = "Reinstall torch: it brings the NVRTC that suits it. SPLATLAB_CACHE must be writable."
    try:
        if not torch.cuda.is_available():
            compile_cubin("view_directions.cu", "sm_90")
            return _Finding(True, f"{version}, compiled a trial kernel")
        ones, ids = torch.ones(1, 3).cuda(), torch.zeros(1, dtype=torch.int64).cuda()
        result = view_directions(3 * ones, ones, ids, PoseGradient.cuda).tolist()
    except (SplatlabError, OSError, RuntimeError) as error:
        return _Finding(False, f"{version}, but a trial kernel failed: {error}", fix)
    if result != [[2, 2, 2]]:
        return _Finding(False, f"{version}, but a trial kernel gave a wrong result", fix)
    return _Finding(True, f"{version}, compiled and ran a trial kernel")


def _gsplat() -> _Finding:
    status = gsplat_status()
    return _Finding(status.ready, status.detail, status.fix)


def _nerfacc() -> _Finding:
    status = nerfacc_status()
    return _Finding(status.ready, f"for model=nerf: {status.detail}", status.fix)


def _wandb() -> _Finding:
    if wandb_logged_in():
        return _Finding(True, "logged in")
    return _Finding(False, "not logged in, so runs are logged offline", "Run `wandb login`.")
