"""PlayCanvas's SOG: quantised attributes as lossless WebP images, with a `meta.json`, in a zip.

We write version 2, which every SOG viewer reads, and read versions 1 to 3.
"""

import io
import json
import logging
import math
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from splatlab import __version__
from splatlab.errors import require
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.geometry.morton import morton_order
from splatlab.splats.formats.common import (
    Stored,
    creating,
    stored_splats,
    stored_whole,
    to_bytes,
    to_logits,
    with_largest,
    without_largest,
)
from splatlab.splats.formats.placement import Placement, placement_for
from splatlab.splats.formats.quantization import Visibility, fit_codebook, fit_palette
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.renderer import fits

_NEWEST_VERSION = 3
_ENTRIES_A_ROW = 64  # of the SH palette's image
_FIRST_QUAT_TAG = 252  # plus the index of the component left out
_POSITION_STEPS = 2**16 - 1
_COARSEST_STEP = 5e-4  # of positions, in training units: about half a pixel of a photo
_MOST_SPLATS = 16380**2  # WebP's limit on a side, rounded down to a multiple of 4
_WORKING_COPIES, _WORKING_ROW_BYTES = 3, 600  # of the splats, and beside them

log = logging.getLogger(__name__)


def encoding_device(gaussians: Gaussians, device: torch.device) -> torch.device:
    """`device`, if `write_sog` would have room there, and else the CPU."""
    if fits(gaussians, device, _WORKING_COPIES, _WORKING_ROW_BYTES):
        return device
    log.warning(
        "The splats are too many for the GPU, so SOG is encoded on the CPU, which fits the "
        "view-dependent colour more coarsely."
    )
    return torch.device("cpu")


def write_sog(
    path: Path,
    gaussians: Gaussians,
    frame: WorldFrame,
    *,
    antialiased: bool = False,
    cameras: Sequence[Camera] = (),  # in the training frame; precision goes to what they see
    device: torch.device | None = None,  # to work on; by default the splats'
) -> int:
    """Returns the count written."""
    require(
        gaussians.rows <= _MOST_SPLATS,
        f"SOG holds at most {_MOST_SPLATS:,} splats. Crop them, or choose another format.",
    )
    device, unmoved = device or gaussians.means.device, WorldFrame(np.zeros(3), 1.0)
    splats = stored_whole(path, gaussians, unmoved, Placement()).map(lambda v: v.to(device))
    seen = Visibility.of(splats, cameras, antialiased)
    placement = _placement(splats, frame)
    splats = placement.to_stored(splats, frame)

    logs = _signed_log(splats.means.double())
    low, high = logs.amin(0), logs.amax(0)
    positions = ((logs - low) / (high - low).clamp_min(1e-30) * _POSITION_STEPS).round().long()
    others, largest = without_largest(splats.quats.cpu().numpy())
    scales, scale_levels = fit_codebook(splats.log_scales, seen.weights[:, None])
    texels = {
        "means_l": positions & 255,
        "means_u": positions >> 8,
        "quats": torch.from_numpy(
            np.column_stack([(others * math.sqrt(2) + 1) * 127.5, largest + _FIRST_QUAT_TAG])
        ),
        "scales": scale_levels,
    }
    meta: dict[str, Any] = {
        "version": 2,
        "asset": {"generator": f"splatlab {__version__}"},
        "count": splats.rows,
        **({"model": "antialiased"} if antialiased else {}),
        "means": _part("means_l", "means_u", mins=low.tolist(), maxs=high.tolist()),
        "scales": _part("scales", codebook=scales.tolist()),
        "quats": _part("quats"),
    }
    dc, images = splats.sh_dc[:, 0], {}
    if splats.sh_degree:
        palette = fit_palette(splats.sh_rest, seen)
        dc = dc + palette.dc_shifts
        texels["shN_labels"] = torch.stack([palette.labels >> n & 255 for n in (0, 8, 16)], 1)
        images["shN_centroids"] = _image(to_bytes(palette.levels.cpu()), _ENTRIES_A_ROW)
        sizes = {"count": len(palette.levels), "bands": splats.sh_degree}
        codebook = palette.codebook.tolist()
        meta["shN"] = _part("shN_centroids", "shN_labels", codebook=codebook, **sizes)
    colors, color_levels = fit_codebook(dc, seen.weights[:, None])
    texels["sh0"] = torch.column_stack([color_levels, 255 * splats.logit_opacities.sigmoid()])
    meta["sh0"] = _part("sh0", codebook=colors.tolist())

    order, width = morton_order(positions).cpu(), 4 * math.ceil(math.sqrt(splats.rows) / 4)
    for name, values in texels.items():
        images[name] = _image(to_bytes(values.cpu()[order]), width)
    with ThreadPoolExecutor() as pool:
        files = dict(zip(images, pool.map(_webp, images.values()), strict=True))
    with creating(path, placement) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.webp"), content)
        archive.writestr(zipfile.ZipInfo("meta.json"), json.dumps(meta))
    return splats.rows


def decode_sog(path: Path) -> Stored:
    """`path` is the zip, or the `meta.json` of one that was unpacked."""
    if path.suffix.lower() == ".json":
        return _decode(path, path.parent)
    with zipfile.ZipFile(path) as archive:
        return _decode(path, zipfile.Path(archive))


def _placement(gaussians: Gaussians, frame: WorldFrame) -> Placement:
    """Positions are logarithmic about the origin, so a scene far from it, or tiny, is moved."""

    def typical_step(placement: Placement) -> float:
        means = placement.to_stored(sample, frame).means
        logs = _signed_log(means)
        steps = (logs.amax(0) - logs.amin(0)) / _POSITION_STEPS * (1 + means.abs())
        return float(steps.amax(1).median()) * placement.scale * frame.scale

    sample = gaussians._replace(sh_rest=gaussians.sh_rest[:, :0])
    usual = placement_for(frame)
    centred = Placement(tuple(frame.origin.tolist()), 0.25 / frame.scale)
    is_too_coarse = typical_step(usual) > max(_COARSEST_STEP, 2 * typical_step(centred))
    return centred if is_too_coarse else usual


def _signed_log(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()


def _part(*images: str, **fields: Any) -> dict[str, Any]:
    return {**fields, "files": [f"{name}.webp" for name in images]}


def _image(items: np.ndarray, items_a_row: int) -> np.ndarray:
    """`[H, W, C]` from `[N, C]`, or from `[N, K, C]` with K pixels an item. Zeros fill it up."""
    padding = np.zeros((-len(items) % items_a_row, *items.shape[1:]), np.uint8)
    rows = (len(items) + len(padding)) // items_a_row
    return np.concatenate([items, padding]).reshape(rows, -1, items.shape[-1])


def _webp(image: np.ndarray) -> bytes:
    """`exact` keeps the colours under an alpha of 0. `quality` and `method` only set the effort."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "webp", lossless=True, exact=True, quality=25, method=2)
    return encoded.getvalue()


def _decode(path: Path, folder: Path | zipfile.Path) -> Stored:
    meta = json.loads((folder / "meta.json").read_bytes())
    version = meta.get("version", 1)
    require(
        version <= _NEWEST_VERSION,
        f"{path} is SOG version {version}, and splatlab reads up to {_NEWEST_VERSION}.",
    )
    count = meta["means"]["shape"][0] if version == 1 else meta["count"]

    def image(part: str, index: int = 0) -> np.ndarray:
        with (folder / meta[part]["files"][index]).open("rb") as file:
            return np.asarray(Image.open(file).convert("RGBA"))

    def texels(part: str, index: int = 0) -> np.ndarray:
        return image(part, index).reshape(-1, 4)[:count].astype(np.int32)

    def values(part: str, levels: np.ndarray, top: int = 255) -> np.ndarray:
        if "codebook" in meta[part]:
            return np.array(meta[part]["codebook"], np.float32)[levels]
        low, high = np.array(meta[part]["mins"]), np.array(meta[part]["maxs"])
        return low + (high - low) * levels / top

    logs = values("means", (texels("means") + 256 * texels("means", 1))[:, :3], _POSITION_STEPS)
    base = texels("sh0")
    colors = values("sh0", base)
    opacities = (base[:, 3] / 204) ** 2 if version == 3 else base[:, 3] / 255
    rest = None
    if "shN" in meta:
        entries, labels = image("shN")[..., :3], texels("shN", 1)
        palette = values("shN", entries.reshape(-1, entries.shape[1] // _ENTRIES_A_ROW, 3))
        place_values = (1, 2**8, 2**16 if version == 3 else 0)
        rest = palette.astype(np.float32)[labels[:, :3] @ place_values]
    gaussians = stored_splats(
        np.sign(logs) * np.expm1(np.abs(logs)),
        values("scales", texels("scales")[:, :3]),
        _quats(texels("quats"), version),
        colors[:, 3] if version == 1 else to_logits(opacities),
        colors[:, :3],
        rest,
    )
    return Stored(gaussians, meta.get("model") == "antialiased")


def _quats(texels: np.ndarray, version: int) -> np.ndarray:
    if version < 3:
        others = (texels[:, :3] / 127.5 - 1) / math.sqrt(2)
        return with_largest(others, (texels[:, 3] - _FIRST_QUAT_TAG).clip(min=0))
    half_angles = (texels[:, :3] - 128) * (math.pi / 2 / 127)  # along the axis
    lengths = np.linalg.norm(half_angles, axis=1, keepdims=True)
    return np.hstack([np.cos(lengths), half_angles * np.sinc(lengths / math.pi)])
