"""From a folder to a `Scene`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splatlab.data import limits
from splatlab.data.checks import check_photos, sees_points
from splatlab.data.cuts import cuts_of
from splatlab.data.decode import Source
from splatlab.data.depth_unit import with_checked_depth
from splatlab.data.image_circle import with_image_circles
from splatlab.data.inspections import Inspections
from splatlab.data.lens import physical_cameras, valid_box
from splatlab.data.messages import counted, listing
from splatlab.data.options import SceneOptions
from splatlab.data.readers import side_files
from splatlab.data.readers.capture import Capture, Shot
from splatlab.data.readers.detect import read_capture
from splatlab.data.readers.unused import name_unused
from splatlab.data.scene import Photo, Scene
from splatlab.data.sources import find_sources
from splatlab.data.split import split_photos
from splatlab.data.world import fit_frame, points_near_cameras, random_points, usable_points
from splatlab.errors import SplatlabError
from splatlab.geometry.frame import WorldFrame

log = logging.getLogger(__name__)


class _Usable(NamedTuple):
    name: str
    shot: Shot
    views: list[Source]


def load_scene(options: SceneOptions, *, as_released: bool = False) -> Scene:
    """Read the cameras and points, and check every photo. `PhotoCache` gives the pixels.

    With `as_released`, the photos and their split are those that release 0.1.0 took from the scene,
    which its runs need.
    """
    if not options.path:
        raise SplatlabError("data.path must name a scene's folder.")
    try:
        return _load(Path(options.path).expanduser().absolute(), options, as_released)
    except OSError as error:
        raise SplatlabError(f"{error.filename or options.path}: {error.strerror}") from error


def _load(path: Path, options: SceneOptions, as_released: bool) -> Scene:
    capture = read_capture(path, options.reconstruction, options.images, as_released=as_released)
    if not capture.shots:
        raise _nothing_left(capture, capture.rejected)
    if not as_released:
        side_files.apply_split_lists(capture)
        capture.points = side_files.find_points(capture, options.points)
        capture.points = points_near_cameras(capture)
    frame, scale = fit_frame(capture)
    with Inspections(capture.path) as inspect:
        sources = find_sources(capture, options, frame.scale, inspect)
    usable, skipped = _usable(capture, sources, options, as_released)
    name_unused(capture, [each.views[0] for each in usable], options)
    if options.depths and not any(each.views[0].depth for each in usable):
        raise SplatlabError(
            f"data.depths is on, but {capture.root} has no depth map for any photo."
        )

    split = split_photos([each.shot.split for each in usable], options, capture.path, as_released)
    owners = [index for index, each in enumerate(usable) for _ in each.views]
    train_ids, test_ids = (tuple(np.flatnonzero(np.isin(owners, part)).tolist()) for part in split)
    photos = _with_lens_ids([p for each in usable for p in _photos(each, frame)], train_ids)

    points = usable_points(capture.points, frame)
    is_random = len(points.xyz) < limits.MIN_POINTS or not sees_points(photos, points.xyz)
    if is_random:
        cameras = [photo.camera for photo in photos]
        points = random_points(cameras, options.random_points, _depth_range(capture, frame))
    scene = Scene(
        photos, train_ids, test_ids, *points, frame, scale, capture.path, tuple(skipped), is_random
    )
    check_photos(scene, inspect)
    return with_checked_depth(scene)


def _depth_range(capture: Capture, frame: WorldFrame) -> list[float] | None:
    ranges = [shot.depth_range for shot in capture.shots if shot.depth_range]
    return (np.median(ranges, axis=0) * frame.scale).tolist() if ranges else None


def _usable(
    capture: Capture, results: Sequence[Source | str], options: SceneOptions, as_released: bool
) -> tuple[list[_Usable], dict[str, str]]:
    """The usable photos sorted by name, and the cause for each of the others."""
    found, skipped = [], dict(capture.rejected)
    for shot, name, result in zip(capture.shots, capture.relative_names(), results, strict=True):
        if isinstance(result, str):
            skipped[name] = result
        else:
            found.append((name, shot, result))
    found.sort(key=lambda each: each[0])
    sources = [source for _, _, source in found]
    if not as_released:
        sources = with_image_circles(sources, options.fisheye_fov)

    usable = []
    for (name, shot, _), source in zip(found, sources, strict=True):
        try:
            usable.append(_Usable(name, shot, _views(source, may_cut=not as_released)))
        except SplatlabError as error:
            skipped[name] = str(error)
    if not usable:
        raise _nothing_left(capture, skipped)
    if skipped:
        total = counted(len(usable) + len(skipped), "photo")
        log.warning("Skipped %d of %s:\n%s", len(skipped), total, _by_cause(skipped))
    return usable, skipped


def _views(source: Source, may_cut: bool) -> list[Source]:
    if (may_cut or source.lens.is_panorama) and (cuts := cuts_of(source.stated_lens)):
        return [replace(source, cut=cut) for cut in cuts]
    valid_box(source.lens)  # refuses a hopeless lens now, and not in the midst of training
    return [source]


def _photos(usable: _Usable, frame: WorldFrame) -> Iterator[Photo]:
    pose = usable.shot.cam_to_world.copy()
    pose[:3, 3] = frame.to_training(pose[:3, 3])
    for view in usable.views:
        name = f"{usable.name}.{view.cut.label}" if view.cut else usable.name
        yield Photo(name, view.camera(pose), view)


def _with_lens_ids(photos: Sequence[Photo], train_ids: Sequence[int]) -> tuple[Photo, ...]:
    """Training photos are numbered first, so that a run's ids do not depend on the others."""
    lenses = [photo.source.stated_lens for photo in photos]
    trained = {photos[i].shot: lenses[i] for i in train_ids}
    ids = physical_cameras(list(trained.values()), lenses)
    return tuple(replace(p, lens_id=ids[lens]) for p, lens in zip(photos, lenses, strict=True))


def _nothing_left(capture: Capture, skipped: dict[str, str]) -> SplatlabError:
    if not skipped:
        return SplatlabError(f"{capture.path} lists no photos.")
    return SplatlabError(f"No photo of {capture.path} can be used:\n{_by_cause(skipped)}")


def _by_cause(skipped: dict[str, str]) -> str:
    names: dict[str, list[str]] = {}
    for name, cause in sorted(skipped.items()):
        names.setdefault(cause, []).append(name)
    lines = [f"{listing(group, 20)}: {cause}" for cause, group in names.items()]
    return "  " + listing(lines, 20, "\n  ")
