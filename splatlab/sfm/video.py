"""Sharp frames, spread evenly over a video. Only one candidate at a time is held."""

import logging
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from splatlab.data.messages import counted
from splatlab.errors import SplatlabError, require
from splatlab.sfm.staging import JPEG, Staged, Staging, covers_sphere
from splatlab.sfm.tags import Tags

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

log = logging.getLogger(__name__)

_FRAMES_A_SECOND, _FEWEST_FRAMES, _MOST_FRAMES = 3, 30, 300
_SHARPNESS_SIDE = 960
# Code points of ITU-T H.273.
_BT709, _UNSPECIFIED, _BT2020, _SRGB = 1, 2, 9, 13
_HDR_CURVES = (16, 18)  # PQ and HLG
_WIDE_PRIMARIES = (_BT2020, 11, 12)  # the others are P3


def stage_video(path: Path, staging: Staging, wanted: int | None) -> list[Staged]:
    """Each photo is named after its frame's number."""
    from av.video.reformatter import VideoReformatter

    with _opened(path) as file:
        stream = file.streams.video[0]
        if stream.codec_context.color_trc in _HDR_CURVES:
            log.info("%-8s %s is HDR; what is brighter than its white is clipped", "video", path)
        # Trimming often only hides frames, by an edit list.
        total = sum(1 for packet in file.demux(stream) if packet.size and not packet.is_discard)
        usual = _FRAMES_A_SECOND * total / float(stream.average_rate or 30)
        stretch = float(stream.sample_aspect_ratio or 1)
    count = min(total, wanted or int(np.clip(usual, _FEWEST_FRAMES, _MOST_FRAMES)))

    staged: list[Staged] = []
    converter = VideoReformatter()  # it keeps the table of colours that takes seconds to make
    with _opened(path) as file:
        frames = tqdm(_decoded(file), "Picking frames", total, False, unit="frame", disable=None)
        for number, frame in _sharpest(frames, total, count):
            image, name = _as_shown(frame, stretch, converter), f"frame_{number:06}.jpg"
            image.save(staging.place_for(name), "JPEG", **JPEG)
            tags = Tags(is_panorama=covers_sphere(image.size) and "SPHERICAL" in frame.side_data)
            photo = staging.describe(name, image.size, path, tags, None)
            staging.save_copy(len(staged), photo, image)
            staged.append(photo)
    log.info("%-8s picked %d of %s in %s", "video", len(staged), counted(total, "frame"), path)
    return staged


def _opened(path: Path) -> "InputContainer":
    import av

    # Cameras write tags that are not UTF-8. PyAV 18, the last for Python 3.11, must be told so.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
    try:
        file = av.open(path.absolute(), "r", **lenient)
    except av.FFmpegError as error:
        raise SplatlabError(f"{path} cannot be read as a video: {error.strerror}.") from error
    streams = file.streams.video
    require(bool(streams and streams[0].codec_context), f"{path} has no video that can be decoded.")
    return file


def _decoded(file: "InputContainer") -> Iterator["VideoFrame"]:
    import av

    stream, damaged = file.streams.video[0], 0
    stream.codec_context.thread_type = "AUTO"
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


def _as_shown(frame: "VideoFrame", stretch: float, converter: "VideoReformatter") -> Image.Image:
    """In sRGB, with square pixels, and turned as a player would."""
    colors = {}
    if frame.color_trc in _HDR_CURVES or frame.color_primaries in _WIDE_PRIMARIES:
        if frame.color_trc not in _HDR_CURVES:
            frame.color_trc = _SRGB  # as players show the curves of other video
        if frame.color_primaries == _UNSPECIFIED:
            frame.color_primaries = _BT2020
        colors = {"dst_color_trc": _SRGB, "dst_color_primaries": _BT709}
    rgb = converter.reformat(frame, round(stretch * frame.width), frame.height, "rgb24", **colors)
    return Image.fromarray(np.rot90(rgb.to_ndarray(), round(frame.rotation / 90)))
