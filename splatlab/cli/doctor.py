"""`splatlab doctor`: what this machine has and lacks for GPU training. It uses no network."""

import netrc
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import torch

from splatlab.errors import SplatlabError
from splatlab.nerf.nerfacc_build import nerfacc_status
from splatlab.ops.compiler import compile_cubin, nvrtc_version
from splatlab.ops.gpu import require_recent_driver, require_recent_gpu
from splatlab.ops.view_directions import PoseGradient, view_directions
from splatlab.splats.gsplat_build import gsplat_status


class _Finding(NamedTuple):
    present: bool
    detail: str
    fix: str = ""


def run() -> int:
    """Print the findings. Returns the exit status: 0 if splats can train on the GPU, else 1."""
    print("To train splats on the GPU:")
    needed = {"torch": _torch, "driver": _driver, "GPU": _gpu, "NVRTC": _nvrtc}
    missing = [name for name, check in needed.items() if not _report(name, check(), "MISSING")]
    if missing:
        print(f"Not ready: {', '.join(missing)}. Training on the CPU works.")
    else:
        print("Ready.")

    for purpose, name, status in (
        ("gsplat's rasterizer, as in recipe=reference,", "gsplat", gsplat_status()),
        ("model=nerf", "nerfacc", nerfacc_status()),
    ):
        print(f"\nOnly for {purpose} on the GPU:")
        _report(name, _Finding(status.ready, status.detail, status.fix), "optional")
    print("\nOnly to follow runs online:")
    _report("wandb", _wandb(), "optional")
    return 1 if missing else 0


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


def _report(name: str, finding: _Finding, if_absent: str) -> bool:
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
    try:
        return _Finding(True, "supports CUDA {}.{}".format(*require_recent_driver()))
    except SplatlabError as error:
        return _Finding(False, str(error))


def _gpu() -> _Finding:
    if not torch.cuda.is_available():
        fix = "Fix torch and the driver first, then check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        return _Finding(False, "torch sees no CUDA device", fix)
    try:
        require_recent_gpu(torch.device("cuda"))
        torch.ones(1, device="cuda").item()
    except SplatlabError as error:
        return _Finding(False, str(error))
    except RuntimeError as error:
        fix = "Check that the GPU is free, and that this build of torch supports it."
        return _Finding(False, f"torch cannot use the GPU: {str(error).splitlines()[0]}", fix)
    gpu = torch.cuda.get_device_properties()
    return _Finding(
        True, f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"
    )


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


def _wandb() -> _Finding:
    if wandb_logged_in():
        return _Finding(True, "logged in")
    return _Finding(False, "not logged in, so runs are logged offline", "Run `wandb login`.")
