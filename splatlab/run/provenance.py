"""What a run ran on: the code, the packages and the GPU."""

import hashlib
import json
import os
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import splatlab
from splatlab.files import resource_dir, write_json
from splatlab.run_folder import RunFolder

_PACKAGE = Path(splatlab.__file__).resolve().parent


def record_start(folder: RunFolder, device_name: str, step: int) -> None:
    """Add an entry, since a run may go on with other code or on another GPU."""
    starts = []
    with suppress(OSError, ValueError, KeyError):
        starts = json.loads(folder.provenance.read_bytes())["starts"]
    start = {
        "step": step,
        "device": device_name,
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        **_software(),
    }
    write_json(folder.provenance, {"starts": [*starts, start]})


@cache
def _software() -> dict[str, Any]:
    described = (package.metadata for package in metadata.distributions())  # each use parses it
    packages = {fields["Name"]: fields["Version"] for fields in described}
    return {
        "commit": _commit(),
        "source_digest": _source_digest(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "packages": {name: packages[name] for name in sorted(filter(None, packages))},
    }


def _commit() -> str | None:
    """Of the checkout, or the one that pip installed. None for a wheel or a plain copy."""
    if (_PACKAGE.parent / ".git").exists():
        describe = ["describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(_PACKAGE.parent), *describe]
            return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(metadata.distribution("splatlab").read_text("direct_url.json") or "{}")
        return origin["vcs_info"]["commit_id"]
    return None


def _source_digest() -> str:
    """Tells two versions of the code apart where there is no commit, or it is dirty."""
    digest = hashlib.sha256()
    for file in (*sorted(_PACKAGE.rglob("*.py")), *sorted(resource_dir("csrc").glob("*.cu*"))):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
