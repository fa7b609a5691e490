"""Sharp frames, spread evenly over a video. Only one candidate at a time is held."""

import logging
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from splatlab.data.messages import counted
from splatlab.errors import SplatlabError, require
from splatlab.sfm.staging import JPEG, Staged, Staging

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

log = logging.getLogger(__name__)

_FRAMES_A_SECOND, _FEWEST_FRAMES, _MOST_FRAMES = 3, 30, 300
_SHARPNESS_SIDE = 960
_HDR_CURVES = (16, 18)  # FFmpeg's numbers for PQ and HLG


def stage_video(path: Path, staging: Staging, wanted: int | None) -> list[Staged]:
    """Each photo is named after its frame's number."""
    with _opened(path) as file:
        stream = file.streams.video[0]
        if stream.codec_context.color_trc in _HDR_CURVES:
            log.warning("%s is HDR, and its frames will look pale. Better film without HDR.", path)
        total = sum(1 for packet in file.demux(stream) if packet.size)
        usual = _FRAMES_A_SECOND * total / float(stream.average_rate or 30)
        stretch = float(stream.sample_aspect_ratio or 1)
    count = min(total, wanted or int(np.clip(usual, _FEWEST_FRAMES, _MOST_FRAMES)))

    staged: list[Staged] = []
    with _opened(path) as file:
        frames = tqdm(_decoded(file), "Picking frames", total, False, unit="frame", disable=None)
        for number, frame in _sharpest(frames, total, count):
            image, name = _as_shown(frame, stretch), f"frame_{number:06}.jpg"
            image.save(staging.place_for(name), "JPEG", **JPEG)
            staging.save_copy(len(staged), image)
            staged.append(Staged(name, image.size))
    log.info("%-8s picked %d of %s", "video", len(staged), counted(total, "frame"))
    return staged


def _opened(path: Path) -> "InputContainer":
    import av

    try:
        file = av.open(path.absolute(), metadata_errors="replace")
    except av.FFmpegError as error:
        raise SplatlabError(f"{path} cannot be read as a video: {error.strerror}.") from error
    streams = file.streams.video
    require(bool(streams and streams[0].codec_context), f"{path} has no video that can be decoded.")
    return file


def _decoded(file: "InputContainer") -> Iterator["VideoFrame"]:
    import av

    stream, damaged = file.streams.video[0], 0
    stream.thread_type = "AUTO"
    for packet in file.demux(stream):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            damaged += 1
    if damaged:
        log.warning("Skipped %s of the video.", counted(damaged, "damaged frame"))


def _sharpest(
    frames: Iterable["VideoFrame"], total: int, count: int
) -> Iterator[tuple[int, "VideoFrame"]]:
    """One from each of `count` equal stretches. Their edges are left out, to keep picks apart."""
    margin = total // count // 5
    for stretch, run in groupby(enumerate(frames), lambda pair: pair[0] * count // total):
        start, stop = (-(-edge * total // count) for edge in (stretch, stretch + 1))
        middle = (pair for pair in run if start + margin <= pair[0] < stop - margin)
        if best := max(middle, key=lambda pair: _sharpness(pair[1]), default=None):
            yield best


def _sharpness(frame: "VideoFrame") -> float:
    scale = min(1, _SHARPNESS_SIDE / max(frame.width, frame.height))
    grey = frame.reformat(round(scale * frame.width), round(scale * frame.height), "gray")
    return float(cv2.Laplacian(grey.to_ndarray(), cv2.CV_32F).var())


def _as_shown(frame: "VideoFrame", stretch: float) -> Image.Image:
    """With square pixels, and turned as a player would."""
    pixels = frame.reformat(round(stretch * frame.width), frame.height, "rgb24").to_ndarray()
    return Image.fromarray(np.rot90(pixels, round(frame.rotation / 90)))
