"""Gathering the photos of a folder, as a phone or a camera left it."""

import logging
import os
import re
import shutil
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from PIL import ExifTags, Image

from splatlab.data import images
from splatlab.data.finder import READABLE, stem
from splatlab.data.images import ImageInfo
from splatlab.data.messages import counted, listing
from splatlab.data.order import in_counting_order
from splatlab.data.parallel import map_photos
from splatlab.data.readers.capture import shared_folders
from splatlab.data.readers.detect import VIDEOS
from splatlab.errors import SplatlabError, require
from splatlab.sfm.staging import JPEG, Staged, Staging

log = logging.getLogger(__name__)

_SHORTEST_SIDE = 64
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_HIDDEN = re.compile(r"\..*|__MACOSX|@eaDir")
_BESIDE_IMAGES = re.compile(r"images_\d+|(masks?|depths?)(_\d+)?")
_OPTICS = ("Make", "Model", "LensModel", "FocalLength", "FocalLengthIn35mmFilm", "DigitalZoomRatio")
_CONVERT = (
    "HEIC and RAW photos are not read. Convert them to JPEG and keep their EXIF, as `heif-convert` "
    "or a photo app's export does; an iPhone takes JPEG with Camera > Formats > Most Compatible."
)


def stage_photos(folder: Path, staging: Staging) -> list[Staged]:
    """In counting order. What cannot be used is named and left out."""
    names = _photo_names(folder)
    inspected = map_photos(_inspect, [folder / name for name in names], "Checking photos")
    usable = {n: i for n, i in zip(names, inspected, strict=True) if isinstance(i, ImageInfo)}
    if faults := [fault for fault in inspected if isinstance(fault, str)]:
        log.warning("Skipped %s:\n  %s", counted(len(faults), "photo"), listing(faults, 20, "\n  "))
    new_names = _scene_names(list(usable), [info.orientation != 1 for info in usable.values()])

    def stage(job: tuple[int, tuple[str, str]]) -> Staged:
        index, (name, new_name) = job
        return _stage(folder / name, usable[name], new_name, index, staging)

    return map_photos(stage, list(enumerate(zip(usable, new_names, strict=True))), "Copying photos")


def _photo_names(folder: Path) -> list[str]:
    def unreadable(error: OSError) -> None:
        raise SplatlabError(f"Cannot read {error.filename}: {error.strerror}.")

    photos: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=unreadable):
        here, is_scene = Path(parent).relative_to(folder), "images" in folders
        for name in list(folders):
            if _HIDDEN.fullmatch(name):
                folders.remove(name)
            elif Path(parent, name).is_symlink() or (is_scene and _BESIDE_IMAGES.fullmatch(name)):
                folders.remove(name)
                others.append(f"{here / name}/")
        for path in (here / name for name in files if not _HIDDEN.fullmatch(name)):
            is_photo = path.suffix.lower() in READABLE and (folder / path).is_file()
            (photos if is_photo else others).append(path.as_posix())

    converted = {stem(name) for name in photos}
    originals = [n for n in others if stem(n) not in (n, *converted) and not _ends(n, READABLE)]
    if not photos:
        require(not originals, f"{folder} holds {listing(sorted(originals), 3)}. {_CONVERT}")
        videos = sorted(str(folder / name) for name in others if _ends(name, VIDEOS))
        hint = f" For a video, name the file itself: {listing(videos, 3)}." if videos else ""
        raise SplatlabError(f"{folder} holds no photos.{hint}")
    if others:
        log.info("%-8s %s", "ignored", listing(sorted(others)))
    if originals:
        log.warning("Skipped %s. %s", listing(sorted(originals)), _CONVERT)
    return in_counting_order(photos)


def _ends(name: str, suffixes: Sequence[str] | set[str]) -> bool:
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
    return info


def _scene_names(names: list[str], turned: list[bool]) -> list[str]:
    """Without the folders that all share, and fit for a COLMAP model on any file system."""
    shared, taken, results = shared_folders(names), set(), []
    for name, is_turned in zip(names, turned, strict=True):
        name = re.sub(r"[\\:\x00-\x1f\ud800-\udfff]", "_", name.split("/", shared)[-1])
        base, _, suffix = unicodedata.normalize("NFC", name).rpartition(".")
        if is_turned and not _ends(name, _JPEG_SUFFIXES):
            suffix = "png"
        while base.casefold() in taken:
            base += "_"
        taken.add(base.casefold())
        results.append(f"{base}.{suffix}")
    return results


def _stage(path: Path, info: ImageInfo, name: str, index: int, staging: Staging) -> Staged:
    size, target = (info.width, info.height), staging.place_for(name)
    if info.orientation == 1:
        shutil.copyfile(path, target)
        image = images.read_color(path, staging.copy_size(size), alpha=False)
    else:
        is_jpeg = _ends(name, _JPEG_SUFFIXES)
        image = images.read_color(path, size, alpha=info.transparent and not is_jpeg)
        image = image.transpose(images.TO_UPRIGHT[info.orientation])
        image, size = image.convert(image.mode.upper()), image.size
        image.info.clear()
        image.save(target, None, **(JPEG if is_jpeg else {}))
    staging.save_copy(index, image.convert("RGB"))
    return Staged(name, size, _camera(path), path)


def _camera(path: Path) -> tuple[str, ...]:
    """What tells cameras and zoom settings apart: EXIF, or failing that the folder."""
    try:
        with Image.open(path) as file:
            exif = file.getexif()
            tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    except Exception:  # damaged EXIF raises anything, and does not harm the pixels
        tags = {}
    optics = tuple(str(tags.get(ExifTags.Base[name], "")) for name in _OPTICS)
    return optics if any(optics) else (str(path.parent),)
