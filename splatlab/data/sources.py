"""Check each photo's files, and settle its size and orientation."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from splatlab.data import images
from splatlab.data.decode import Layer, Source
from splatlab.data.images import ImageInfo
from splatlab.data.inspections import Inspect
from splatlab.data.lens import Lens
from splatlab.data.options import SceneOptions
from splatlab.data.pairing import PhotoFiles, pair_files
from splatlab.data.parallel import map_photos
from splatlab.data.readers.capture import Capture, Shot
from splatlab.errors import SplatlabError


class _TooSmall(SplatlabError):
    """A wrong option, which stops the run, and not a bad photo, which is skipped."""


def find_sources(
    capture: Capture, options: SceneOptions, world_scale: float, inspect: Inspect
) -> list[Source | str]:
    """For each shot, how to decode it, or why it cannot be used."""

    def source_or_cause(job: tuple[Shot, PhotoFiles | str]) -> Source | str:
        shot, files = job
        if isinstance(files, str):
            return files
        try:
            return _source(shot, files, options, world_scale, inspect)
        except _TooSmall:
            raise
        except SplatlabError as error:
            return str(error)

    jobs = list(zip(capture.shots, pair_files(capture, options), strict=True))
    return map_photos(source_or_cause, jobs, "Checking photos")


def _source(
    shot: Shot, files: PhotoFiles, options: SceneOptions, world_scale: float, inspect: Inspect
) -> Source:
    if isinstance(shot.lens, Lens):
        stated = shot.lens
    else:
        info = inspect(files.largest)
        stated = shot.lens(info.width * files.factor, info.height * files.factor)
    color, info, size = _color(files, stated, options.downscale, inspect)
    if options.max_width and size[0] > options.max_width:  # rounded down, as the 3DGS code does
        size = options.max_width, max(1, size[1] * options.max_width // size[0])
    lens = stated.resized(*size)

    def layer(path: Path, extra: ImageInfo) -> Layer:
        """A mask or depth map may have been made from the stored photo or the upright one."""
        if info.orientation >= 5 and _is_sideways(extra, stated):
            turn = images.TO_STORED[info.orientation] if color.turn is None else color.turn
            return Layer(_fitting(path, extra.height, extra.width, stated), turn)
        return Layer(_fitting(path, extra.width, extra.height, stated))

    alpha = options.alpha if info.transparent or shot.clear_levels else None
    source = Source(stated, lens, color, alpha, clear_levels=shot.clear_levels)
    if files.mask:
        # Instant NGP paints what moves, where the others paint what to keep.
        inverted = files.mask.name.startswith("dynamic_mask_")
        source = replace(
            source, mask=layer(files.mask, inspect(files.mask)), mask_is_inverted=inverted
        )
    if files.depth:
        depth = inspect(files.depth)
        if depth.samples == "color":
            raise SplatlabError(f"{files.depth}: a depth map needs one channel of 16 or 32 bits")
        stated_unit, is_float = options.depth_unit or shot.depth_unit, depth.samples == "float"
        unit = stated_unit or (1 if is_float and not shot.depth_is_nerfstudios else 0.001)
        source = replace(
            source,
            depth=layer(files.depth, depth),
            depth_scale=unit * world_scale,
            depth_is_guessed=not stated_unit and is_float and shot.depth_is_nerfstudios,
        )
    return source


def _color(
    files: PhotoFiles, stated: Lens, downscale: int | None, inspect: Inspect
) -> tuple[Layer, ImageInfo, tuple[int, int]]:
    """The file to decode, what it holds, and the size to train at."""

    def oriented(path: Path) -> tuple[Layer, ImageInfo, tuple[int, int]]:
        info = inspect(path)
        if info.samples == "float":
            raise SplatlabError(f"{path}: has floating-point pixels; convert it to 8 or 16 bits")
        turn, size = None, (info.width, info.height)
        if info.orientation >= 5 and _is_sideways(info, stated):
            turn, size = images.TO_UPRIGHT[info.orientation], size[::-1]
        return Layer(_fitting(path, *size, stated), turn), info, size

    if downscale is None:
        return oriented(files.largest)
    exact = stated.width / downscale, stated.height / downscale

    def is_exact(size: tuple[int, int]) -> bool:  # tools round either way
        return abs(size[0] - exact[0]) < 1 and abs(size[1] - exact[1]) < 1

    if files.ready_made:
        with suppress(SplatlabError):  # the largest photo makes as good a copy
            layer, info, size = oriented(files.ready_made)
            if is_exact(size):
                return layer, info, size
    layer, info, size = oriented(files.largest)
    if is_exact(size):
        return layer, info, size
    target = max(1, round(exact[0])), max(1, round(exact[1]))
    if target[0] > size[0]:
        raise _TooSmall(
            f"data.downscale={downscale} asks for {target[0]}×{target[1]}, but {files.largest} "
            f"has only {size[0]}×{size[1]}. Leave data.downscale out, or set it to "
            f"{stated.width // (size[0] + 1) + 1} or more."
        )
    return layer, info, target


def _misfit(width: int, height: int, lens: Lens) -> float:
    """How far the shape is from the camera's, in pixels of the shorter side."""
    return abs(width * lens.height - height * lens.width) / max(lens.width, lens.height)


def _is_sideways(info: ImageInfo, lens: Lens) -> bool:
    return _misfit(info.width, info.height, lens) > max(1, _misfit(info.height, info.width, lens))


def _fitting(path: Path, width: int, height: int, lens: Lens) -> Path:
    """Refuse another shape than the camera's: a crop cannot be told from a stretch or a turn."""
    if _misfit(width, height, lens) > 2 + 0.02 * min(width, height):
        raise SplatlabError(
            f"{path}: {width}×{height} is not the shape of its camera, {lens.width}×{lens.height}"
        )
    return path
