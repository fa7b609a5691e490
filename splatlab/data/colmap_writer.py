"""Write cameras and points as a binary COLMAP model."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from splatlab.data.lens import COLMAP_MODELS, Lens
from splatlab.files import replacing
from splatlab.geometry.camera import Camera

_POINT = np.dtype(
    [("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8"), ("track_length", "<u8")]
)


def write_colmap(
    folder: Path,
    names: Sequence[str],
    cameras: Sequence[Camera],
    points: np.ndarray,  # [N, 3] float64
    colors: np.ndarray,  # [N, 3] uint8
    lenses: Sequence[Lens] | None = None,  # in place of the cameras' own intrinsics
) -> None:
    """Put `cameras.bin`, `images.bin` and `points3D.bin` in `folder`, without tracks.

    Photos with equal intrinsics share one camera.
    """
    lenses = lenses or [Lens("PINHOLE", c.width, c.height, c.fx, c.fy, c.cx, c.cy) for c in cameras]
    lens_ids: dict[Lens, int] = {}
    images = []
    for image_id, (name, camera, lens) in enumerate(zip(names, cameras, lenses, strict=True), 1):
        lens_id = lens_ids.setdefault(lens, len(lens_ids) + 1)
        header = struct.pack("<I7dI", image_id, *_pose(camera), lens_id)
        images.append(header + os.fsencode(name) + b"\0" + struct.pack("<Q", 0))
    intrinsics = [_intrinsics(lens_id, lens) for lens, lens_id in lens_ids.items()]

    records = np.zeros(len(points), _POINT)
    records["id"], records["xyz"], records["rgb"] = np.arange(1, len(points) + 1), points, colors
    records["error"] = -1  # COLMAP's "unknown"

    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / "cameras.bin", len(intrinsics), b"".join(intrinsics))
    _write(folder / "images.bin", len(images), b"".join(images))
    _write(folder / "points3D.bin", len(records), records.tobytes())


def _intrinsics(lens_id: int, lens: Lens) -> bytes:
    model, params = lens.to_colmap()
    model_id = list(COLMAP_MODELS).index(model)
    return struct.pack(f"<IiQQ{len(params)}d", lens_id, model_id, lens.width, lens.height, *params)


def _pose(camera: Camera) -> tuple[float, ...]:
    """World to camera, as a quaternion (wxyz) and a translation."""
    rotation = Rotation.from_matrix(camera.cam_to_world[:3, :3].T)
    x, y, z, w = rotation.as_quat()
    # Use the rotation as stored: far from the origin, any difference would move the centre.
    return (w, x, y, z, *-(rotation.as_matrix() @ camera.center))


def _write(path: Path, count: int, records: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(struct.pack("<Q", count) + records)
