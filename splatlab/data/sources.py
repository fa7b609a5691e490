"""Pair each listed photo with its files, and settle its size and orientation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from splatlab.data import images
from splatlab.data.decode import Layer, Source
from splatlab.data.finder import Finder, Found, stem
from splatlab.data.images import ImageInfo
from splatlab.data.inspections import Inspections
from splatlab.data.lens import Lens, valid_box
from splatlab.data.options import SceneOptions
from splatlab.data.parallel import map_photos
from splatlab.data.readers.capture import Capture, Shot
from splatlab.errors import SplatlabError

Inspect = Callable[[Path], ImageInfo]


class _Files(NamedTuple):
    largest: Path
    factor: int  # K, if `largest` is from `images_K`
    ready_made: Path | None  # from `images_K` for the K that was asked for
    mask: Path | None
    depth: Path | None


class _TooSmall(SplatlabError):
    """A wrong option, which stops the run, and not a bad photo, which is skipped."""


def find_sources(capture: Capture, options: SceneOptions, world_scale: float) -> list[Source | str]:
    """For each shot, how to decode it, or why it cannot be used."""
    jobs = list(zip(capture.shots, _find_files(capture, options), strict=True))
    with Inspections(capture.path) as inspect:

        def source_or_cause(job: tuple[Shot, _Files | str]) -> Source | str:
            shot, files = job
            try:
                if isinstance(files, str):
                    return files
                return _source(shot, files, options, world_scale, inspect)
            except _TooSmall:
                raise
            except SplatlabError as error:
                return str(error)

        return map_photos(source_or_cause, jobs, "Checking photos")


def _find_files(capture: Capture, options: SceneOptions) -> list[_Files | str]:
    finder, shots, folder = Finder(capture.root), capture.shots, options.images or "images"
    if options.images and not finder.sized_folders(folder):
        raise SplatlabError(f"data.images: {capture.root / folder} is not a folder.")
    by_factor = finder.locate([shot.name for shot in shots], folder, only=bool(options.images))
    missing = f"not found in {capture.root}"
    if not by_factor:
        return [f"{missing} (data.images=DIR names the photos' folder)"] * len(shots)
    # One size serves all, so that deleting a photo drops it even if a reduced copy remains.
    counts = {factor: sum(map(bool, found)) for factor, found in by_factor.items()}
    factor = min(factor for factor, count in counts.items() if 2 * count > max(counts.values()))
    ready = by_factor.get(options.downscale or factor, by_factor[factor])
    named_masks = _named(finder, [shot.mask for shot in shots if options.masks], "masks")
    named_depths = _named(finder, [shot.depth for shot in shots if options.depths], "depths")
    mask_folders = [*finder.sized_folders("masks"), *finder.sized_folders("mask")]
    depth_folders = [*finder.sized_folders("depths"), *finder.sized_folders("depth")]

    results: list[_Files | str] = []
    owners: dict[Path, str] = {}
    for shot, photo, small in zip(shots, by_factor[factor], ready, strict=True):
        if photo is None:
            results.append(missing)
            continue
        if (owner := owners.setdefault(photo.path, shot.name)) != shot.name:
            raise SplatlabError(f"{capture.path}: {owner} and {shot.name} both match {photo.path}.")
        mask = depth = None
        if options.masks:
            mask = named_masks.get(shot.mask) if shot.mask else _mask(finder, photo, mask_folders)
        if options.depths:
            depth = (
                named_depths.get(shot.depth) if shot.depth else _depth(finder, photo, depth_folders)
            )
        if options.masks and shot.mask and not mask:
            results.append(f"its mask_path is {missing} (data.masks=false goes without masks)")
        elif options.depths and shot.depth and not depth:
            results.append(f"its depth map is {missing} (data.depths=false goes without depth)")
        else:
            results.append(_Files(photo.path, factor, small and small.path, mask, depth))
    return results


def _named(finder: Finder, names: Sequence[str | None], folder: str) -> dict[str, Path]:
    """The largest file for each name that has one."""
    given = [name for name in names if name]
    return {
        name: found.path
        for files in reversed(finder.locate(given, folder).values())
        for name, found in zip(given, files, strict=True)
        if found
    }


def _mask(finder: Finder, photo: Found, folders: list[tuple[int, Path]]) -> Path | None:
    def marked(name: str) -> list[str]:  # as COLMAP, RealityScan and Metashape name them
        return [
            f"{name}.png",
            f"{name}.mask.png",
            f"{stem(name)}.mask.png",
            f"{stem(name)}_mask.png",
        ]

    beside = [*marked(photo.path.name), f"dynamic_mask_{photo.path.stem}.png"]
    apart = [stem(photo.name), *marked(photo.name)]
    for folder, names in [*((folder, apart) for _, folder in folders), (photo.path.parent, beside)]:
        if mask := finder.find_one(((folder, name) for name in names), f"The mask of {photo.name}"):
            return mask
    return None


def _depth(finder: Finder, photo: Found, folders: list[tuple[int, Path]]) -> Path | None:
    names = [stem(photo.name), f"{photo.name}.png", f"{stem(photo.name)}_depth.png"]
    for _, folder in folders:
        if depth := finder.find_one(((folder, name) for name in names), f"{photo.name}'s depth"):
            return depth
    return None


def _source(
    shot: Shot, files: _Files, options: SceneOptions, world_scale: float, inspect: Inspect
) -> Source:
    if isinstance(shot.lens, Lens):
        stated = shot.lens
    else:
        info = inspect(files.largest)
        stated = shot.lens(info.width * files.factor, info.height * files.factor)
    color, info, size = _color(files, stated, options.downscale, inspect)
    lens = stated.resized(*size)
    valid_box(lens)  # refuses a hopeless lens now, and not in the midst of training

    def layer(path: Path | None) -> Layer | None:
        """A mask or depth map may have been made from the stored photo or the upright one."""
        if path is None:
            return None
        extra = inspect(path)
        if info.orientation >= 5 and _is_sideways(extra, stated):
            turn = images.TO_STORED[info.orientation] if color.turn is None else color.turn
            return Layer(_fitting(path, extra.height, extra.width, stated), turn)
        return Layer(_fitting(path, extra.width, extra.height, stated))

    depth_scale = 1.0
    if files.depth:
        if (samples := inspect(files.depth).samples) == "color":
            raise SplatlabError(f"{files.depth}: a depth map needs one channel of 16 or 32 bits")
        default_unit = 1.0 if samples == "float" else 0.001
        depth_scale = (options.depth_unit or shot.depth_unit or default_unit) * world_scale
    return Source(
        lens,
        color,
        alpha=options.alpha if info.transparent else None,
        mask=layer(files.mask),
        # Instant NGP paints what moves, where the others paint what to keep.
        mask_is_inverted=bool(files.mask and files.mask.name.startswith("dynamic_mask_")),
        depth=layer(files.depth),
        depth_scale=depth_scale,
    )


def _color(
    files: _Files, stated: Lens, downscale: int | None, inspect: Inspect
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
