"""`splatlab sfm`: from photos or a video to a scene that is ready to train."""

import logging
import shlex
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from splatlab.data.colmap_writer import write_colmap
from splatlab.data.lens import Lens
from splatlab.data.messages import counted, listing
from splatlab.data.parallel import photo_threads
from splatlab.data.readers.detect import VIDEOS
from splatlab.errors import require
from splatlab.files import writing
from splatlab.geometry.camera import Camera
from splatlab.sfm.job import LOG, Group, Job, Solution, solve
from splatlab.sfm.photos import stage_photos
from splatlab.sfm.scratch import scratch_in
from splatlab.sfm.staging import Staged, Staging, copy_name
from splatlab.sfm.video import stage_video

log = logging.getLogger(__name__)

_FEWEST_PHOTOS = 3
_MOST_FOR_ALL_PAIRS = 50
_GOOD_SHARE = 0.8
_FEW_FEATURES = 500


@dataclass(frozen=True)
class SfmOptions:
    frames: int | None = None  # to pick from a video
    feature_size: int = 1600
    lens: str = "SIMPLE_RADIAL"
    all_pairs: bool = False

    def __post_init__(self) -> None:
        require(self.frames is None or self.frames >= _FEWEST_PHOTOS, "--frames must be 3 or more.")
        require(self.feature_size >= 128, "--feature-size must be 128 or more.")


def sfm(source: Path, out: Path, options: SfmOptions) -> None:
    """Writes `images` and `sparse/0` in `out` once all has gone well, and otherwise nothing."""
    require(
        find_spec("pycolmap") is not None,
        'splatlab sfm needs pycolmap. In your clone of splatlab, run: pip install ".[sfm]"',
    )
    with writing(out):
        _check_places(source, out, options)
        with scratch_in(out) as scratch:
            staging = Staging(scratch, options.feature_size)
            if source.is_dir():
                photos = stage_photos(source, staging)
            else:
                photos = stage_video(source, staging, options.frames)
            require(
                len(photos) >= _FEWEST_PHOTOS,
                f"{source} gives {counted(len(photos), 'usable photo')}. A scene needs at least "
                f"{_FEWEST_PHOTOS}, and a good one dozens.",
            )
            job = _job(photos, staging, options)
            solution = solve(job, scratch)
            placed, advice = len(solution.placed), _advice(solution, job, source.is_file())
            outcome = f"{placed:,} of {counted(len(photos), 'photo')} registered"
            require(placed >= _FEWEST_PHOTOS, f"{outcome}, so there is no scene. {advice}")
            _write_model(staging, photos, solution, options.lens)
            for name in ("images", LOG, "sparse"):
                (scratch / name).rename(out / name)

    log.info(
        "%s, with %s and a reprojection error of %.2f px.",
        *(outcome, counted(len(solution.points), "point"), solution.error),
    )
    if missing := [photo.name for i, photo in enumerate(photos) if i not in solution.placed]:
        log.warning("Not registered: %s.", listing(missing, 50))
    if placed < _GOOD_SHARE * len(photos):
        log.warning("Few photos registered. %s", advice)
    log.info("Train it with: splatlab train %s data.grid=auto", shlex.quote(f"data.path={out}"))


def _check_places(source: Path, out: Path, options: SfmOptions) -> None:
    require(source.exists(), f"{source} does not exist.")
    if source.is_dir():
        require(options.frames is None, f"--frames is for a video, and {source} is a folder.")
        require(
            not out.resolve().is_relative_to(source.resolve()),
            f"{out} is inside {source}, which splatlab leaves as it is. Choose a folder beside it.",
        )
    else:
        require(
            source.suffix.lower() in VIDEOS,
            f"{source} is neither a folder of photos nor a video ({', '.join(VIDEOS)}).",
        )


def _job(photos: Sequence[Staged], staging: Staging, options: SfmOptions) -> Job:
    groups: dict[Hashable, Group] = {}
    for index, photo in enumerate(photos):
        group = Group([], staging.copy_size(photo.size), photo.original)
        groups.setdefault((photo.camera, photo.size), group).ids.append(index)
    log.info("%-8s %s, from %s", "photos", f"{len(photos):,}", counted(len(groups), "camera"))
    names = [copy_name(index) for index in range(len(photos))]
    all_pairs = options.all_pairs or len(photos) <= _MOST_FOR_ALL_PAIRS
    return Job(staging.copies, names, [*groups.values()], options.lens, all_pairs, photo_threads())


def _write_model(
    staging: Staging, photos: Sequence[Staged], solution: Solution, model: str
) -> None:
    names, cameras, lenses = [], [], []
    for index, (pose, params) in sorted(solution.placed.items()):
        name, size = photos[index][:2]
        lens = Lens.from_colmap(model, *staging.copy_size(size), params).resized(*size)
        names.append(name)
        cameras.append(Camera(*size, lens.fx, lens.fy, lens.cx, lens.cy, pose))
        lenses.append(lens)
    folder = staging.folder / "sparse" / "0"
    write_colmap(folder, names, cameras, solution.points, solution.colors, lenses)


def _advice(solution: Solution, job: Job, is_video: bool) -> str:
    tips = []
    if solution.other_models:
        sizes = listing([str(count) for count in solution.other_models])
        tips.append(f"Other groups ({sizes} photos) did not join: add views that link them.")
    if (features := int(np.median(solution.features))) < _FEW_FEATURES:
        tips.append(
            f"A typical photo has only {features} features: it is blurred, dark, small or plain. "
            "Add light, and put something with texture in view."
        )
    if is_video:
        tips.append(f"Pick frames closer together: --frames {2 * len(job.names)}.")
    if not job.all_pairs:
        tips.append("Match every photo with every other: --all-pairs.")
    tips += [
        "Look closer with a larger --feature-size, or name a fisheye with --lens OPENCV_FISHEYE.",
        "Walk between shots and do not turn on the spot. Let neighbours overlap by two thirds.",
        "Keep the subject still: a turntable, mirrors and glass mislead the matching.",
    ]
    return "What to try:" + "".join(f"\n  - {tip}" for tip in tips)
