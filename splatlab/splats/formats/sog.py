"""PlayCanvas's SOG: quantised attributes as lossless WebP images, with a `meta.json`, in a zip.

We write version 2, which every SOG viewer reads, and read versions 1 to 3.
"""

import json
import math
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from splatlab.errors import require
from splatlab.splats.formats.common import Stored, stored_splats, to_logits, with_largest

_NEWEST_VERSION = 3
_ENTRIES_A_ROW = 64  # of the SH palette's image
_FIRST_QUAT_TAG = 252  # plus the index of the component left out


def decode_sog(path: Path) -> Stored:
    """`path` is the zip, or the `meta.json` of one that was unpacked."""
    if path.suffix.lower() == ".json":
        return _decode(path, path.parent)
    with zipfile.ZipFile(path) as archive:
        return _decode(path, zipfile.Path(archive))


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

    logs = values("means", (texels("means") + 256 * texels("means", 1))[:, :3], 65535)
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
