"""Gathering the photos of a folder, as a phone or a camera left it."""

import logging
import os
import re
import shutil
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from splatlab.data import images
from splatlab.data.finder import READABLE, Finder, stem
from splatlab.data.images import HEIF_SUFFIXES, ImageInfo
from splatlab.data.messages import counted, listing
from splatlab.data.order import in_counting_order
from splatlab.data.pairing import find_masks
from splatlab.data.parallel import map_photos
from splatlab.data.readers.capture import shared_folders
from splatlab.data.readers.detect import VIDEOS
from splatlab.errors import SplatlabError, require
from splatlab.sfm.staging import JPEG, Staged, Staging, covers_sphere
from splatlab.sfm.tags import read_tags

log = logging.getLogger(__name__)

_SHORTEST_SIDE = 64
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_HIDDEN = re.compile(r"\..*|__MACOSX|@eaDir")
_MASKS = re.compile(r"masks?(_\d+)?", re.IGNORECASE)
_OTHER_MASKS = re.compile(r".*[ _-]masks?|masks?[ _-].*", re.IGNORECASE)
_BESIDE_IMAGES = re.compile(r"images_\d+|depths?(_\d+)?")
_CONVERT = "RAW photos are not read. Convert them to JPEG, and keep their EXIF."


class Contents(NamedTuple):
    """Names within a folder."""

    photos: list[str]
    others: list[str]  # files, and folders that are not searched


def clips_in(folder: Path) -> list[Path]:
    """Its videos, unless it holds photos: a phone saves a short video beside each of those."""
    photos, others = _contents(folder)
    videos = [name for name in others if _ends(name, VIDEOS)]
    if videos and not photos and _holds_masks(folder):
        log.warning("The masks in %s fit no video's frames. --mask gives one for them all.", folder)
    return [] if photos else [folder / name for name in in_counting_order(videos)]


def stage_photos(folder: Path, staging: Staging) -> list[Staged]:
    """In counting order. What cannot be used is named and left out."""
    masks = _with_masks(folder, _photo_names(folder))
    inspected = map_photos(_inspect, [folder / name for name in masks], "Checking photos")
    usable = {n: i for n, i in zip(masks, inspected, strict=True) if isinstance(i, ImageInfo)}
    if faults := [fault for fault in inspected if isinstance(fault, str)]:
        log.warning("Skipped %s:\n  %s", counted(len(faults), "photo"), listing(faults, 20, "\n  "))
    new_names = _scene_names(list(usable), [info.orientation != 1 for info in usable.values()])

    def stage(job: tuple[int, tuple[str, str]]) -> Staged:
        index, (name, new_name) = job
        return _stage(folder / name, masks[name], usable[name], new_name, index, staging)

    return map_photos(stage, list(enumerate(zip(usable, new_names, strict=True))), "Copying photos")


def _contents(folder: Path) -> Contents:
    def unreadable(error: OSError) -> None:
        raise SplatlabError(f"Cannot read {error.filename}: {error.strerror}.")

    photos: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=unreadable):
        here, is_scene = Path(parent).relative_to(folder), "images" in folders
        for name in list(folders):
            is_layer = _OTHER_MASKS.fullmatch(name) or (is_scene and _BESIDE_IMAGES.fullmatch(name))
            if _HIDDEN.fullmatch(name) or _MASKS.fullmatch(name):
                folders.remove(name)
            elif is_layer or Path(parent, name).is_symlink():
                folders.remove(name)
                others.append(f"{here / name}/")
        for path in (here / name for name in files if not _HIDDEN.fullmatch(name)):
            is_photo = path.suffix.lower() in READABLE and (folder / path).is_file()
            (photos if is_photo else others).append(path.as_posix())
    return Contents(photos, others)


def _photo_names(folder: Path) -> list[str]:
    photos, others = _contents(folder)
    conversions = {stem(name) for name in photos if not _ends(name, HEIF_SUFFIXES)}
    others += [name for name in photos if _ends(name, HEIF_SUFFIXES) and stem(name) in conversions]
    photos = sorted({*photos} - {*others})

    converted = {stem(name) for name in photos}
    originals = [n for n in others if stem(n) not in (n, *converted) and not _ends(n, READABLE)]
    if not photos:
        require(not originals, f"{folder} holds {listing(sorted(originals), 3)}. {_CONVERT}")
        raise SplatlabError(f"{folder} holds no photos and no videos.")
    if others:
        log.info("%-8s %s", "ignored", listing(sorted(others)))
    if originals:
        log.warning("Skipped %s. %s", listing(sorted(originals)), _CONVERT)
    return in_counting_order(photos)


def _with_masks(folder: Path, names: list[str]) -> dict[str, Path | None]:
    """Each photo and its mask, without the images that turn out to be masks."""
    folder = folder.resolve()
    top = folder.parent if folder.name == "images" else folder
    paths = [folder / name for name in names]
    by_root: dict[Path, list[Path]] = {}
    for path in paths:
        above = (parent for parent in path.parents if parent.is_relative_to(top))
        by_root.setdefault(next(filter(_holds_masks, above), top), []).append(path)
    masks: dict[Path, Path | None] = {}
    for root, photos in by_root.items():
        inside = [photo.relative_to(root).as_posix() for photo in photos]
        if not shared_folders(inside):  # such as a preview that lies beside `images`
            inside = [name.removeprefix("images/") for name in inside]
        masks |= zip(photos, find_masks(Finder(root), inside, photos), strict=True)
    are_masks = set(masks.values())
    return {n: masks[path] for n, path in zip(names, paths, strict=True) if path not in are_masks}


def _holds_masks(folder: Path) -> bool:
    return any(path.name.lower() in ("masks", "mask") for path in folder.glob("*/"))


def _ends(name: str, suffixes: Iterable[str]) -> bool:
    return name.lower().endswith(tuple(suffixes))


def _inspect(path: Path) -> ImageInfo | str:
    try:
        info = images.inspect_image(path)
    except SplatlabError as error:
        return str(error)
    if info.samples == "float":
        return f"{path}: has floating-point pixels; convert it to 8 or 16 bits"
    if min(info.width, info.height) < _SHORTEST_SIDE:
        return f"{path}: is only {info.width}×{info.height}"
    if read_tags(path).is_panorama and not covers_sphere((info.width, info.height)):
        return f"{path}: is a part of a panorama, and only whole ones (2:1) can be used"
    return info


def portable(name: str) -> str:
    """Fit for a COLMAP model on any file system."""
    return unicodedata.normalize("NFC", re.sub(r"[\\:\x00-\x1f\ud800-\udfff]", "_", name))


def _scene_names(names: list[str], turned: list[bool]) -> list[str]:
    """Without the folders that all share, and distinct whatever their suffix or letter case."""
    shared, taken, results = shared_folders(names), set(), []
    for name, is_turned in zip(names, turned, strict=True):
        base, _, suffix = portable(name.split("/", shared)[-1]).rpartition(".")
        if is_turned and not _ends(name, _JPEG_SUFFIXES):
            suffix = "png"
        while base.casefold() in taken:
            base += "_"
        taken.add(base.casefold())
        results.append(f"{base}.{suffix}")
    return results


def _stage(
    path: Path, mask_path: Path | None, info: ImageInfo, name: str, index: int, staging: Staging
) -> Staged:
    size, target, tags = (info.width, info.height), staging.place_for(name), read_tags(path)
    upright = size[::-1] if info.orientation >= 5 else size
    photo = staging.describe(name, upright, tags.optics or path.parent, tags, path)
    mask = images.read_mask(mask_path) if mask_path else None
    if info.orientation == 1:
        shutil.copyfile(path, target)
        image = images.read_color(path, staging.copy_size(photo), alpha=False)
    else:
        is_jpeg = _ends(name, _JPEG_SUFFIXES)
        image = images.read_color(path, size, alpha=info.transparent and not is_jpeg)
        image = image.transpose(images.TO_UPRIGHT[info.orientation])
        image = image.convert(image.mode.upper())
        image.info.clear()
        image.save(target, None, **(JPEG if is_jpeg else {}))
        # A mask follows the stored pixels, as in training, unless it has the upright shape alone.
        if mask and (mask.width > mask.height) == (info.width > info.height):
            mask = mask.transpose(images.TO_UPRIGHT[info.orientation])
    staging.save_copy(index, photo, image.convert("RGB"), mask)
    return photo
