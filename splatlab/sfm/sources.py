"""The folders and videos that the user named, as one list of photos."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from splatlab.data.messages import counted
from splatlab.data.readers.detect import VIDEOS
from splatlab.errors import require
from splatlab.sfm.photos import clips_in, portable, stage_photos
from splatlab.sfm.staging import PANORAMA, Staged, Staging, covers_sphere
from splatlab.sfm.video import stage_video

log = logging.getLogger(__name__)

FEWEST_PHOTOS = 3


def checked_sources(given: Sequence[Path], out: Path, frames: int | None) -> list[Path]:
    """Folders of photos, and videos."""
    for index, source in enumerate(given):
        require(source.exists(), f"{source} does not exist.")
        require(
            source.is_dir() or source.suffix.lower() in VIDEOS,
            f"{source} is neither a folder of photos nor a video ({', '.join(VIDEOS)}).",
        )
        require(
            not out.resolve().is_relative_to(source.resolve()),
            f"{out} is inside {source}, which splatlab leaves as it is. Choose a folder beside it.",
        )
        for other in [*given[:index], *given[index + 1 :]]:
            require(
                not (source.is_dir() and source.resolve().is_relative_to(other.resolve())),
                f"{source} is part of {other}, so its photos would count twice. Name only one.",
            )
    found = [path for one in given for path in (one.is_dir() and clips_in(one)) or [one]]
    require(
        frames is None or any(source.is_file() for source in found),
        f"--frames is for a video, and {given[0]} is a folder of photos.",
    )
    return list({source.resolve(): source for source in found}.values())


def stage_sources(sources: Sequence[Path], staging: Staging, frames: int | None) -> list[Staged]:
    """Each of several sources gets a subfolder."""
    photos: list[Staged] = []
    taken = set()
    for source in sources:
        name = portable(source.stem if source.is_file() else source.resolve().name)
        while name.casefold() in taken:
            name += "_"
        taken.add(name.casefold())
        part = replace(staging, subfolder=f"{name}/" * (len(sources) > 1), first=len(photos))
        if source.is_dir():
            photos += stage_photos(source, part)
        else:
            photos += stage_video(source, part, frames)
    require(
        len(photos) >= FEWEST_PHOTOS,
        f"{' with '.join(map(str, sources))} gives {counted(len(photos), 'usable photo')}. A scene "
        f"needs at least {FEWEST_PHOTOS}, and a good one dozens.",
    )
    require(
        staging.lens != PANORAMA or any(photo.lens == PANORAMA for photo in photos),
        f"--lens {PANORAMA} is for panoramas that are twice as wide as high, and there is none.",
    )
    if any(covers_sphere(photo.size) and photo.lens != PANORAMA for photo in photos):
        log.warning("Some photos are 2:1. If they are 360° panoramas, add --lens %s.", PANORAMA)
    return photos
