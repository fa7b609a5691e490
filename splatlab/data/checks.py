"""Warnings about parts of a scene that disagree, or from which nothing can be learnt."""

import logging
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from splatlab.data.decode import Source
from splatlab.data.inspections import Inspect
from splatlab.data.messages import counted, listing
from splatlab.data.options import Alpha
from splatlab.data.scene import Photo, Scene
from splatlab.data.world import subject_depths
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Camera, pixels_and_depths
from splatlab.geometry.sampling import thinned

log = logging.getLogger(__name__)

_SAMPLED_POINTS = 20_000
_SAMPLED_PHOTOS = 64
_FEW_PERCENT = 0.5  # of a photo: less than a subject fills
_SAME_CAMERA = 5e-4  # in training units and radians: about half a pixel of a thousand
_UNDISTORTED_SIZES = (0.85, 1.18)  # undistortion resizes by this much, and people by more


def check_photos(scene: Scene, inspect: Inspect) -> None:
    train, test = (
        list({scene.photos[i].shot: scene.photos[i] for i in ids}.values())
        for ids in (scene.train_ids, scene.test_ids)
    )
    _check_masks(train, test, inspect)
    _check_repeats(train, test, inspect)
    _check_sizes([*train, *test], inspect)
    if scene.points_are_random:
        _check_axes([*train, *test])
    _warn(
        [photo for photo in (*train, *test) if _is_off_center(photo.source)],
        "The principal point of %s is at or past the edge. Unless they are crops, cx and cy are "
        "not in pixels, or are for another size.",
    )
    _warn(
        [photo for photo in (*train, *test) if photo.source.color.turn is not None],
        "Turned %s upright by the EXIF orientation, because only that fits the camera.",
    )
    _warn(
        [photo for photo in (*train, *test) if inspect(photo.source.color.path).is_black],
        "Nothing shows in %s: all black, or all transparent.",
    )


def _check_masks(train: Sequence[Photo], test: Sequence[Photo], inspect: Inspect) -> None:
    def kept_share(photo: Photo) -> float:
        source = photo.source
        if source.alpha is Alpha.ignore and inspect(source.color.path).is_black:
            return 0
        bright = inspect(source.mask.path).bright_share if source.mask else 1
        return 1 - bright if source.mask and source.mask_is_inverted else bright

    remedy = "A mask is bright where the photo is kept; data.masks=false goes without masks."
    if not any(map(kept_share, train)):
        raise SplatlabError(
            f"The masks hide all of every training photo, so nothing can be learnt. {remedy}"
        )
    shares = [(photo, kept_share(photo)) for photo in (*train, *test)]
    hidden = [photo for photo, share in shares if share == 0]
    _warn(hidden, f"The masks hide every pixel of %s. {remedy}")
    specks = [photo for photo, share in shares if 0 < share < _FEW_PERCENT / 100]
    _warn(specks, f"The masks keep under {_FEW_PERCENT}%% of %s, and may be inverted. {remedy}")


def _check_repeats(train: Sequence[Photo], test: Sequence[Photo], inspect: Inspect) -> None:
    """The camera finds a copy that was resized or compressed again."""

    def camera(photo: Photo) -> list[float]:
        lens = photo.source.stated_lens
        view = np.divide([lens.fx, lens.cx, lens.cy], 10 * lens.width)  # fitted less exactly
        return [*photo.shot_to_world[:3].flat, *view]

    by_pixels = {inspect(photo.source.color.path).checksum: photo for photo in train}
    cameras, repeats = KDTree([camera(photo) for photo in train]), []
    for photo in test:
        distance, nearest = cameras.query(camera(photo), p=np.inf)
        by_camera = train[nearest] if distance < _SAME_CAMERA else None
        if repeated := by_pixels.get(inspect(photo.source.color.path).checksum, by_camera):
            repeats.append(f"{photo.shot} = {repeated.shot}")
    if repeats:
        log.warning(
            "Held-out photos repeat the pixels or the pose of training photos, so the scores will "
            "be too high: %s. Remove the copies.",
            listing(repeats),
        )


def _check_sizes(photos: Sequence[Photo], inspect: Inspect) -> None:
    """A file of nearly its camera's size is likely from the other side of an undistortion."""

    def size(path: Path) -> tuple[int, int]:
        info = inspect(path)
        return info.width, info.height

    def nearly(path: Path, other: tuple[int, int]) -> bool:
        (low, high), own = _UNDISTORTED_SIZES, size(path)
        differs = np.abs(np.subtract(sorted(own), sorted(other))).max() > 2
        return differs and low < max(own) / max(other) < high

    odd: dict[str, list[tuple[Photo, Path]]] = {"photo": [], "mask": [], "depth map": []}
    for photo in photos:
        source = photo.source
        sizes = [(source.stated_lens.width, source.stated_lens.height), size(source.color.path)]
        for kind, layer in zip(odd, (source.color, source.mask, source.depth), strict=True):
            if layer and any(nearly(layer.path, other) for other in sizes):
                odd[kind].append((photo, layer.path))
    for kind, found in odd.items():
        if found:
            lens, path = found[0][0].source.stated_lens, found[0][1]
            log.warning(
                "Nearly the camera's size, but not quite: %s, such as %s, %d×%d for a %s camera of "
                "%d×%d. If they were made before undistortion and the camera after it, or the "
                "other way round, they do not line up: undistort both alike.",
                counted(len(found), kind),
                path,
                *size(path),
                lens.model,
                lens.width,
                lens.height,
            )


def _is_off_center(source: Source) -> bool:
    lens = source.stated_lens
    return max(abs(lens.cx / lens.width - 0.5), abs(lens.cy / lens.height - 0.5)) > 0.48


def _check_axes(photos: Sequence[Photo]) -> None:
    """Without points, only this shows poses whose z axis was taken the wrong way."""
    turned = np.stack([photo.shot_to_world for photo in photos]) * [1, -1, -1, 1]
    is_cut = any(photo.source.cut for photo in photos)
    if len(photos) > 2 and not is_cut and subject_depths(turned) is not None:
        log.warning(
            "The cameras face away from one point. If they were aimed at a subject, the poses "
            "follow another convention: transforms.json has y up and z back, and COLMAP y down and "
            "z forward."
        )


def sees_points(photos: Sequence[Photo], points: np.ndarray) -> bool:
    """Whether any photo does. Warns if most do not."""
    sample = thinned(points, _SAMPLED_POINTS)
    shots = [list(views) for _, views in groupby(photos, lambda photo: photo.shot)]
    seeing = [
        any(len(points_in_view(view.camera, sample)) for view in views)
        for views in thinned(shots, _SAMPLED_PHOTOS)
    ]
    if np.mean(seeing) < 0.5:
        log.warning(
            "%s The points are behind the cameras or beside them: they may be in other "
            "coordinates, or the poses may follow another convention of axes.",
            f"{1 - np.mean(seeing):.0%} of the photos see none of the points."
            if any(seeing)
            else "No camera sees any of the points, so training starts from random ones.",
        )
    return any(seeing)


def points_in_view(camera: Camera, points: np.ndarray) -> np.ndarray:
    """`[M, 3]`: the pixel coordinates and depth of those of `points [N, 3]` that it sees."""
    with np.errstate(all="ignore"):  # a point without depth is not seen
        x, y, depths = pixels_and_depths(camera, points)
    seen = (depths > 1e-9) & (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    return np.column_stack([x[seen], y[seen], depths[seen]])


def _warn(photos: Sequence[Photo], message: str) -> None:
    if photos:
        names = listing([photo.shot for photo in photos])
        log.warning(message, f"{counted(len(photos), 'photo')} ({names})")
