"""LLFF's `poses_bounds.npy`, whose rows follow the photos in the order of their names."""

from pathlib import Path

import numpy as np

from splatlab.data import images
from splatlab.data.finder import Finder
from splatlab.data.lens import Lens
from splatlab.data.messages import counted
from splatlab.data.readers.capture import Capture, Shot, rigid_pose
from splatlab.errors import SplatlabError

FILE_NAME = "poses_bounds.npy"


def read_llff(path: Path, photo_folder: str | None = None) -> Capture:
    rows = images.open_array(path)
    if rows.ndim != 2 or rows.shape[1] != 17 or rows.dtype.kind != "f":
        raise SplatlabError(f"{path}: expected 17 numbers for each photo, not {list(rows.shape)}.")
    finder, folder = Finder(path.parent), photo_folder or "images"
    listings = [finder.images_in(place) for _, place in finder.sized_folders(folder)]
    names = next((names for names in listings if len(names) == len(rows)), None)
    if names is None:
        raise SplatlabError(
            f"{path} has {counted(len(rows), 'pose')} and no names, so {path.parent / folder} must "
            f"hold exactly as many photos, not {len(listings[0]) if listings else 0}."
        )
    capture = Capture(path, path.parent)
    for index, (name, row) in enumerate(zip(names, rows.astype(np.float64), strict=True)):
        where = f"{path}, row {index}"
        try:
            capture.add(_shot(name, row), where)
        except SplatlabError as error:
            capture.rejected[name] = f"{where}: {error}"
    return capture


def _shot(name: str, row: np.ndarray) -> Shot:
    if not np.isfinite(row).all():
        raise SplatlabError("a number is not finite")
    down, right, back, center, (height, width, focal) = row[:15].reshape(3, 5).T.tolist()
    params = [focal, width / 2, height / 2]
    lens = Lens.from_colmap("SIMPLE_PINHOLE", round(width), round(height), params)
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([right, down, np.negative(back), center])
    near, far = row[15:].tolist()
    bounds = (near, far) if 0 < near < far < 1e6 * near else None
    return Shot(name, lens, rigid_pose(matrix, "the pose"), depth_range=bounds)
