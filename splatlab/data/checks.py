"""Warnings about parts of a scene that disagree, or from which nothing can be learnt."""

import logging
from collections.abc import Hashable, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from splatlab.data.decode import Source
from splatlab.data.inspections import Inspect
from splatlab.data.messages import counted, listing
from splatlab.data.options import Alpha
from splatlab.data.scene import Photo, Scene
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Camera

log = logging.getLogger(__name__)

_SAMPLED_POINTS = 20_000
_SAMPLED_PHOTOS = 64
_UNDISTORTED_SIZES = (0.85, 1.18)  # undistortion resizes by this much, and people by more


def check_photos(scene: Scene, inspect: Inspect) -> None:
    train, test = (
        list({scene.photos[i].shot: scene.photos[i] for i in ids}.values())
        for ids in (scene.train_ids, scene.test_ids)
    )
    _check_masks(train, test, inspect)
    _check_repeats(train, test, inspect)
    _check_sizes([*train, *test], inspect)
    _warn(
        [photo for photo in (*train, *test) if photo.source.color.turn is not None],
        "Turned %s upright by the EXIF orientation, because only that fits the camera.",
    )
    _warn(
        [photo for photo in (*train, *test) if inspect(photo.source.color.path).is_black],
        "Nothing shows in %s: all black, or all transparent.",
    )


def _check_masks(train: Sequence[Photo], test: Sequence[Photo], inspect: Inspect) -> None:
    def keeps_nothing(source: Source) -> bool:
        if source.alpha is Alpha.ignore and inspect(source.color.path).is_black:
            return True
        mask = source.mask and inspect(source.mask.path)
        return bool(mask and (mask.is_white if source.mask_is_inverted else mask.is_black))

    remedy = "A mask is bright where the photo is kept; data.masks=false goes without masks."
    if all(keeps_nothing(photo.source) for photo in train):
        raise SplatlabError(
            f"The masks hide all of every training photo, so nothing can be learnt. {remedy}"
        )
    hidden = [photo for photo in (*train, *test) if keeps_nothing(photo.source)]
    _warn(hidden, f"The masks hide every pixel of %s. {remedy}")


def _check_repeats(train: Sequence[Photo], test: Sequence[Photo], inspect: Inspect) -> None:
    """The pose finds a copy that was compressed again, if it was not also registered again."""

    def marks(photo: Photo) -> tuple[Hashable, ...]:
        pose = tuple(photo.shot_to_world.round(5).flat)
        return inspect(photo.source.color.path).checksum, (pose, photo.source.stated_lens)

    trained = {mark: photo.shot for photo in train for mark in marks(photo)}
    repeats = [
        f"{photo.shot} = {repeated[0]}"
        for photo in test
        if (repeated := [trained[mark] for mark in marks(photo) if mark in trained])
    ]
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


def sees_points(photos: Sequence[Photo], points: np.ndarray) -> bool:
    """Whether any photo does. Warns if most do not."""
    sample = points[:: 1 + len(points) // _SAMPLED_POINTS]
    shots = [list(views) for _, views in groupby(photos, lambda photo: photo.shot)]
    seeing = [
        any(len(points_in_view(view.camera, sample)) for view in views)
        for views in shots[:: 1 + len(shots) // _SAMPLED_PHOTOS]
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
    depths = (points - camera.center) @ camera.cam_to_world[:3, 2]
    ahead = depths > 1e-9
    pixels = camera.project(points[ahead])
    inside = ((pixels >= 0) & (pixels < (camera.width, camera.height))).all(1)
    return np.column_stack([pixels, depths[ahead]])[inside]


def _warn(photos: Sequence[Photo], message: str) -> None:
    if photos:
        names = listing([photo.shot for photo in photos])
        log.warning(message, f"{counted(len(photos), 'photo')} ({names})")
