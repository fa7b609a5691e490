"""From a folder to a `Scene`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from splatlab.data import limits
from splatlab.data.lens import physical_cameras
from splatlab.data.messages import counted, listing
from splatlab.data.options import SceneOptions
from splatlab.data.readers.capture import Capture, Shot, Split
from splatlab.data.readers.detect import read_capture
from splatlab.data.scene import Photo, Scene
from splatlab.data.sources import find_sources
from splatlab.data.world import fit_frame, random_points, usable_points
from splatlab.errors import SplatlabError
from splatlab.geometry.frame import WorldFrame

log = logging.getLogger(__name__)


def load_scene(options: SceneOptions) -> Scene:
    """Read the cameras and points, and check every photo. `PhotoCache` gives the pixels."""
    if not options.path:
        raise SplatlabError("data.path must name a scene's folder.")
    try:
        capture = read_capture(Path(options.path).expanduser().absolute(), options.reconstruction)
        if not capture.shots:
            raise _nothing_left(capture, capture.rejected)
        frame, scale = fit_frame(capture)
        used, skipped = _photos(capture, options, frame)
    except OSError as error:
        raise SplatlabError(f"{error.filename or options.path}: {error.strerror}") from error
    photos = tuple(photo for photo, _ in used)
    if options.depths and not any(photo.source.depth for photo in photos):
        raise SplatlabError(
            f"data.depths is on, but {capture.root} has no depth map for any photo."
        )
    train_ids, test_ids = _split([shot.split for _, shot in used], options)
    if not train_ids:
        raise SplatlabError(
            f"{capture.path}: no photo is left to train on. data.test_every=0 and "
            "data.val_every=0 train on all."
        )
    photos = _with_lens_ids(photos, train_ids)
    points = usable_points(capture.points, frame)
    too_few = len(points.xyz) < limits.MIN_POINTS
    if too_few:
        points = random_points([photo.camera for photo in photos], options.random_points)
    return Scene(
        photos, train_ids, test_ids, *points, frame, scale, capture.path, tuple(skipped), too_few
    )


def _photos(
    capture: Capture, options: SceneOptions, frame: WorldFrame
) -> tuple[list[tuple[Photo, Shot]], dict[str, str]]:
    """The usable photos sorted by name, and the cause for each of the others."""
    used, skipped = [], dict(capture.rejected)
    sources = find_sources(capture, options, frame.scale)
    for shot, name, source in zip(capture.shots, capture.relative_names(), sources, strict=True):
        if isinstance(source, str):
            skipped[name] = source
            continue
        pose = shot.cam_to_world.copy()
        pose[:3, 3] = frame.to_training(pose[:3, 3])
        used.append((Photo(name, source.lens.undistorted(pose), source), shot))
    if not used:
        raise _nothing_left(capture, skipped)
    if skipped:
        total = counted(len(used) + len(skipped), "photo")
        log.warning("Skipped %d of %s:\n%s", len(skipped), total, _by_cause(skipped))
    return sorted(used, key=lambda pair: pair[0].name), skipped


def _with_lens_ids(photos: Sequence[Photo], train_ids: Sequence[int]) -> tuple[Photo, ...]:
    """Training photos are numbered first, so that a run's ids do not depend on the others."""
    lenses = [photo.source.stated_lens for photo in photos]
    trained = {photos[i].shot: lenses[i] for i in train_ids}
    ids = physical_cameras(list(trained.values()), lenses)
    return tuple(replace(p, lens_id=ids[lens]) for p, lens in zip(photos, lenses, strict=True))


def _split(own: Sequence[Split | None], options: SceneOptions) -> tuple[tuple[int, ...], ...]:
    ids = range(len(own))
    if options.test_every == 0:
        train, test = list(ids), []
    elif any(own):
        train, test = ([i for i in ids if own[i] is part] for part in (Split.train, Split.test))
    else:
        train, test = _hold_out(ids, options.test_every)
    if options.val_every:
        train, test = _hold_out(train, options.val_every)
    return tuple(train), tuple(test)


def _hold_out(ids: Sequence[int], every: int) -> tuple[list[int], list[int]]:
    return [i for place, i in enumerate(ids) if place % every], list(ids[::every])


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
