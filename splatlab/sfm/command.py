"""`splatlab sfm`: from photos and videos to a scene that is ready to train."""

import logging
import shlex
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil

from splatlab.data.colmap_writer import write_colmap
from splatlab.data.images import read_mask
from splatlab.data.lens import Lens
from splatlab.data.messages import counted, listing
from splatlab.data.parallel import photo_threads
from splatlab.errors import require
from splatlab.files import writing
from splatlab.geometry.alignment import IDENTITY, Similarity
from splatlab.geometry.camera import Camera
from splatlab.sfm.gps import GEOREFERENCE, Sites, find_sites, georeference, write_georeference
from splatlab.sfm.job import GOOD_SHARE, LOG, CameraGroup, Job, Solution, solve
from splatlab.sfm.scratch import scratch_in
from splatlab.sfm.sources import FEWEST_PHOTOS, checked_sources, stage_sources
from splatlab.sfm.staging import (
    PANORAMA,
    USUAL_LENS,
    Staged,
    Staging,
    copy_name,
    mask_of,
)

log = logging.getLogger(__name__)

_MOST_FOR_ALL_PAIRS = 50
_SIFT_BYTES_PER_PIXEL = 250
_FEW_FEATURES = 500


@dataclass(frozen=True)
class SfmOptions:
    frames: int | None = None  # to pick from each video
    feature_size: int = 1600
    lens: str = USUAL_LENS
    all_pairs: bool = False
    mask: Path | None = None  # for every photo that has none of its own
    mapper: str = "auto"
    gps: bool = True

    def __post_init__(self) -> None:
        require(self.frames is None or self.frames >= FEWEST_PHOTOS, "--frames must be 3 or more.")
        require(self.feature_size >= 128, "--feature-size must be 128 or more.")


def sfm(sources: Sequence[Path], out: Path, options: SfmOptions) -> None:
    """Writes `images` and `sparse/0` in `out` once all has gone well, and otherwise nothing."""
    require(
        find_spec("pycolmap") is not None,
        'splatlab sfm needs pycolmap. In your clone of splatlab, run: pip install ".[sfm]"',
    )
    with writing(out):
        sources = checked_sources(sources, out, options.frames)
        mask = read_mask(options.mask) if options.mask else None
        with scratch_in(out) as scratch:
            staging = Staging(scratch, options.feature_size, options.lens, mask)
            photos = stage_sources(sources, staging, options.frames)
            sites = find_sites([photo.tags.position for photo in photos]) if options.gps else None
            job = _job(photos, sites, staging, options)
            solution = solve(job, scratch)
            placed, advice = len(solution.placed), _advice(solution, job, photos)
            outcome = f"{placed:,} of {counted(len(photos), 'photo')} registered"
            require(placed >= FEWEST_PHOTOS, f"{outcome}, so there is no scene. {advice}")
            _write_model(staging, photos, solution, sites)
            for name in ("images", "masks", GEOREFERENCE, LOG, "sparse"):
                if (scratch / name).exists():
                    (scratch / name).rename(out / name)

    log.info(
        "%s by the %s mapper, with %s and a reprojection error of %.2f px.",
        outcome,
        solution.mapper,
        counted(len(solution.points), "point"),
        solution.error,
    )
    if missing := [photo.name for i, photo in enumerate(photos) if i not in solution.placed]:
        log.warning("Not registered: %s.", listing(missing, 50))
    if placed < GOOD_SHARE * len(photos):
        log.warning("Few photos registered. %s", advice)
    log.info("Train it with: splatlab train %s data.grid=auto", shlex.quote(f"data.path={out}"))


def _job(
    photos: Sequence[Staged], sites: Sites | None, staging: Staging, options: SfmOptions
) -> Job:
    groups: dict[Hashable, CameraGroup] = {}
    for index, photo in enumerate(photos):
        group = CameraGroup(
            [], staging.copy_size(photo), photo.lens, photo.tags.focal, photo.original
        )
        groups.setdefault((photo.camera, photo.size, photo.lens), group).ids.append(index)
    names = [copy_name(index) for index in range(len(photos))]
    facts = {
        "panoramas": sum(photo.lens == PANORAMA for photo in photos),
        "with a mask": sum(mask_of(staging.copies / name).exists() for name in names),
        "with GPS": sum(photo.tags.position is not None for photo in photos),
    }
    details = "".join(f"; {count:,} {fact}" for fact, count in facts.items() if count)
    log.info(
        "%-8s %s, from %s%s", "photos", f"{len(photos):,}", counted(len(groups), "camera"), details
    )

    is_small = len(photos) <= _MOST_FOR_ALL_PAIRS
    automatic = ("incremental",) if is_small else ("global", "incremental")
    pixels = max(group.size[0] * group.size[1] for group in groups.values())
    fitting = psutil.virtual_memory().available // (_SIFT_BYTES_PER_PIXEL * pixels)
    return Job(
        staging.copies,
        names,
        list(groups.values()),
        sites.metres if sites else None,
        all_pairs=options.all_pairs or is_small,
        mappers=automatic if options.mapper == "auto" else (options.mapper,),
        threads=max(1, min(photo_threads(), fitting)),
    )


def _write_model(
    staging: Staging, photos: Sequence[Staged], solution: Solution, sites: Sites | None
) -> None:
    ids, cameras, lenses = sorted(solution.placed), [], []
    for index in ids:
        photo, (pose, params) = photos[index], solution.placed[index]
        lens = Lens.from_colmap(photo.lens, *staging.copy_size(photo), params).resized(*photo.size)
        cameras.append(Camera(*photo.size, lens.fx, lens.fy, lens.cx, lens.cy, pose))
        lenses.append(lens)
    move = _to_metres(staging.folder, cameras, sites, ids) if sites else IDENTITY
    write_colmap(
        staging.folder / "sparse" / "0",
        [photos[index].name for index in ids],
        [replace(camera, cam_to_world=move.apply(camera.cam_to_world)) for camera in cameras],
        move.move_points(solution.points),
        solution.colors,
        lenses,
    )


def _to_metres(folder: Path, cameras: list[Camera], sites: Sites, ids: list[int]) -> Similarity:
    found = georeference(cameras, sites.metres[ids])
    if found is None:
        log.warning("The GPS tags are too few or too rough for a scale, so the scene has no unit.")
        return IDENTITY
    write_georeference(folder, sites.origin, found.error)
    log.info(
        "The scene is in metres, z up. A typical camera is %.1f m from its GPS tag.", found.error
    )
    if not found.is_levelled_by_gps:
        log.info(
            "The tags lie near one line, so the roll about it comes from the cameras' horizon."
        )
    return found.to_metres


def _advice(solution: Solution, job: Job, photos: Sequence[Staged]) -> str:
    tips = []
    if solution.other_models:
        sizes = listing([str(count) for count in solution.other_models])
        tips.append(f"Other groups ({sizes} photos) did not join: add views that link them.")
    if (features := int(np.median(solution.features))) < _FEW_FEATURES:
        tips.append(
            f"A typical photo has only {features} features: it is blurred, dark, small or plain. "
            "Add light, and put something with texture in view."
        )
    if frames := Counter(photo.camera for photo in photos if photo.original is None):
        tips.append(f"Pick frames closer together: --frames {2 * max(frames.values())}.")
    if not job.all_pairs:
        tips.append("Match every photo with every other: --all-pairs.")
    tips += [
        "Look closer with a larger --feature-size, or name a fisheye with --lens OPENCV_FISHEYE.",
        "Walk between shots and do not turn on the spot. Let neighbours overlap by two thirds.",
        "Keep the subject still: a turntable, mirrors and glass mislead the matching.",
    ]
    return "What to try:" + "".join(f"\n  - {tip}" for tip in tips)
