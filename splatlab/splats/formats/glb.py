"""Binary glTF with `KHR_gaussian_splatting`: one primitive of points, in float32.

glTF has y up where a PLY has it down, so the splats are turned half round z, as splat-transform
turns them.
"""

import json
import logging
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatlab import __version__
from splatlab.errors import require
from splatlab.geometry import sh
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.formats.common import (
    LARGEST_LOG_SCALE,
    Stored,
    creating,
    stored_splats,
    stored_whole,
    to_bytes,
    to_log_scales,
    to_logits,
)
from splatlab.splats.formats.placement import placement_for
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.rotation import rotated

_EXTENSION = "KHR_gaussian_splatting"
_HALF_TURN = np.diag([-1.0, -1.0, 1.0])
_HEADER = struct.Struct("<4sIII4s")  # the file's, and that of its JSON chunk
_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5126: "<f4"}
_FLOAT, _BYTE, _ARRAY_BUFFER, _POINTS = 5126, 5121, 34962, 0
_MOST_BINARY_BYTES = 2**32 - 2**16  # which leaves room for the JSON
_WIDTHS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4}
_SH_NAMES = [
    f"{_EXTENSION}:SH_DEGREE_{degree}_COEF_{index}"
    for degree in range(sh.MAX_DEGREE + 1)
    for index in range(2 * degree + 1)
]

log = logging.getLogger(__name__)


def write_glb(
    path: Path, gaussians: Gaussians, frame: WorldFrame, *, antialiased: bool = False
) -> int:
    """Returns the count written."""
    if antialiased:
        log.warning("%s: glTF has no flag for antialiasing. Turn it on in the viewer.", path)
    one = gaussians.map(lambda values: torch.zeros(1, *values.shape[1:]))
    require(
        gaussians.rows * sum(values.nbytes for _, values in _attributes(one)) <= _MOST_BINARY_BYTES,
        f"{path} would pass glTF's limit of 4 GiB. Use --sh-degree or --crop.",
    )
    placement = placement_for(frame)
    splats = rotated(stored_whole(path, gaussians, frame, placement), _HALF_TURN)
    attributes = dict(_attributes(splats))
    text = json.dumps(_document(attributes, antialiased)).encode()
    text += b" " * (-len(text) % 4)
    binary_bytes = sum(values.nbytes for values in attributes.values())
    total = _HEADER.size + len(text) + 8 + binary_bytes
    with creating(path, placement) as file:
        file.write(_HEADER.pack(b"glTF", 2, total, len(text), b"JSON") + text)
        file.write(struct.pack("<I4s", binary_bytes, b"BIN"))
        file.writelines(values.tobytes() for values in attributes.values())
    return splats.rows


def decode_glb(path: Path) -> Stored:
    with path.open("rb") as file:
        magic, _, _, length, _ = _HEADER.unpack(file.read(_HEADER.size))
        require(magic == b"glTF", f"{path} is not a binary glTF file.")
        document = json.loads(file.read(length))
        binary = memoryview(file.read())[8:]
    primitives = [each for mesh in document.get("meshes", []) for each in mesh["primitives"]]
    primitives = [each for each in primitives if _EXTENSION in each.get("extensions", {})]
    require(len(primitives) > 0, f"{path} holds no splats: nothing in it uses {_EXTENSION}.")
    is_moved = any({"matrix", "rotation", "scale", "translation"} & {*n} for n in document["nodes"])
    require(
        len(primitives) == 1
        and not is_moved
        and {*document.get("extensionsRequired", [])} <= {_EXTENSION},
        f"{path} has several sets of splats, node transforms or compression, which splatlab does "
        "not read. Export it as a PLY.",
    )
    accessors = primitives[0]["attributes"]

    def values(name: str) -> np.ndarray:
        return _accessor_values(document, binary, accessors[name])

    colors = np.stack([values(name) for name in _SH_NAMES if name in accessors], 1)
    gaussians = stored_splats(
        values("POSITION"),
        to_log_scales(values(f"{_EXTENSION}:SCALE")),
        np.roll(values(f"{_EXTENSION}:ROTATION"), 1, 1),
        to_logits(values(f"{_EXTENSION}:OPACITY")[:, 0]),
        colors[:, 0],
        colors[:, 1:],
    )
    antialiased = document.get("extras") == {"antialiased": True}
    return Stored(rotated(gaussians, _HALF_TURN), antialiased)


def _attributes(splats: Gaussians) -> Iterator[tuple[str, np.ndarray]]:
    opacities = splats.logit_opacities.sigmoid()[:, None]
    yield "POSITION", splats.means.numpy()
    # For viewers without the extension, which draw points. glTF's vertex colours are linear.
    srgb = (0.5 + sh.DC * splats.sh_dc[:, 0]).clamp(0, 1)
    linear = torch.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    yield "COLOR_0", to_bytes(255 * torch.cat([linear, opacities], 1))
    yield f"{_EXTENSION}:ROTATION", splats.quats.roll(-1, 1).numpy()
    yield f"{_EXTENSION}:SCALE", splats.log_scales.clamp_max(LARGEST_LOG_SCALE).exp().numpy()
    yield f"{_EXTENSION}:OPACITY", opacities.numpy()
    coefficients = [splats.sh_dc[:, 0], *splats.sh_rest.unbind(1)]
    yield from zip(_SH_NAMES, (values.numpy() for values in coefficients), strict=False)


def _document(attributes: dict[str, np.ndarray], antialiased: bool) -> dict[str, Any]:
    views, accessors, offset = [], [], 0
    kinds = {width: kind for kind, width in _WIDTHS.items()}
    for index, (name, values) in enumerate(attributes.items()):
        span = {"byteOffset": offset, "byteLength": values.nbytes}
        views.append({"buffer": 0, "target": _ARRAY_BUFFER, **span})
        offset += values.nbytes
        accessor = {"bufferView": index, "count": len(values), "type": kinds[values.shape[1]]}
        accessor["componentType"] = _FLOAT
        if name == "COLOR_0":
            accessor |= {"componentType": _BYTE, "normalized": True}
        if name == "POSITION":
            accessor |= {"min": values.min(0).tolist(), "max": values.max(0).tolist()}
        accessors.append(accessor)
    primitive = {
        "mode": _POINTS,
        "attributes": {name: index for index, name in enumerate(attributes)},
        "extensions": {_EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    }
    return {
        "asset": {"version": "2.0", "generator": f"splatlab {__version__}"},
        "extensionsUsed": [_EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": offset}],
        "extras": {"antialiased": antialiased},
    }


def _accessor_values(document: dict[str, Any], binary: memoryview, index: int) -> np.ndarray:
    accessor = document["accessors"][index]
    view = document["bufferViews"][accessor["bufferView"]]
    kind, width = np.dtype(_COMPONENTS[accessor["componentType"]]), _WIDTHS[accessor["type"]]
    offset = view.get("byteOffset", 0) + accessor.get("byteOffset", 0)
    strides = (view.get("byteStride", width * kind.itemsize), kind.itemsize)
    values = np.ndarray((accessor["count"], width), kind, binary, offset, strides)
    return values / np.iinfo(kind).max if accessor.get("normalized") else values
