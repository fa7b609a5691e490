"""Pair each listed photo with its files: itself, a reduced copy, its mask and its depth map."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from splatlab.data.finder import Finder, stem
from splatlab.data.messages import listing
from splatlab.data.options import SceneOptions
from splatlab.data.readers.capture import Capture, shared_folders
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)


class PhotoFiles(NamedTuple):
    largest: Path
    factor: int  # K, if `largest` is from `images_K`
    ready_made: Path | None  # from `images_K` for the K that was asked for
    mask: Path | None
    depth: Path | None


def pair_files(capture: Capture, options: SceneOptions) -> list[PhotoFiles | str]:
    """For each shot, its files, or which of them is missing."""
    finder, shots = Finder(*capture.roots), capture.shots
    for option in ("images", "mask_folder"):
        if (folder := getattr(options, option)) and not finder.sized_folders(folder):
            raise SplatlabError(f"data.{option}: {capture.roots[-1] / folder} is not a folder.")
    names = [shot.name for shot in shots]
    folder = options.images or capture.photo_folder
    by_factor = finder.locate(names, folder, only=bool(options.images))
    missing = f"not found in {capture.roots[-1]}"
    if not by_factor:
        likely = listing([folder.name for folder in finder.folders_with(names[:1])])
        remedy = "data.images=DIR names the photos' folder" + f": try {likely}" * bool(likely)
        return [f"{missing} ({remedy})"] * len(shots)
    # One size serves all, so that deleting a photo drops it even if a reduced copy remains.
    counts = {factor: sum(map(bool, found)) for factor, found in by_factor.items()}
    factor = min(factor for factor, count in counts.items() if 2 * count > max(counts.values()))
    photos = by_factor[factor]
    ready_made = by_factor.get(options.downscale or factor, photos)
    _check_distinct(capture, photos)

    masks: Sequence[Path | None] = [None] * len(shots)
    depths = masks
    if options.masks:
        given = [shot.mask for shot in shots]
        mask_folder = options.mask_folder or capture.mask_folder
        masks = _companions(finder, _MASKS, names, photos, given, mask_folder)
        if not any(masks) and not mask_folder and (found := _mask_folder(finder, given, photos)):
            log.warning("Using the masks in %s. data.mask_folder=DIR names others.", found)
            masks = _companions(finder, _MASKS, names, photos, given, str(found))
    if options.depths:
        depths = _companions(finder, _DEPTHS, names, photos, [shot.depth for shot in shots])

    results: list[PhotoFiles | str] = []
    for shot, photo, small, mask, depth in zip(
        shots, photos, ready_made, masks, depths, strict=True
    ):
        if photo is None:
            results.append(missing)
        elif options.masks and shot.mask and not mask:
            remedy = "data.mask_folder=DIR names the folder; data.masks=false goes without masks"
            results.append(f"its mask_path is {missing} ({remedy})")
        elif options.depths and shot.depth and not depth:
            results.append(f"its depth map is {missing} (data.depths=false goes without depth)")
        else:
            results.append(PhotoFiles(photo, factor, small, mask, depth))
    return results


def _mask_folder(
    finder: Finder, given: Sequence[str | None], photos: Sequence[Path | None]
) -> Path | None:
    """The only folder that has all the masks that the capture names without a folder."""
    if not (names := [name for name in given if name]):
        return None
    of_photos = {photo.parent for photo in photos if photo}
    folders = [
        folder
        for folder in finder.folders_with(names)
        if folder not in of_photos and not re.search("image|input|depth|normal", folder.name, re.I)
    ]
    return folders[0] if len(folders) == 1 else None


def _check_distinct(capture: Capture, photos: Sequence[Path | None]) -> None:
    owners: dict[Path, str] = {}
    for shot, photo in zip(capture.shots, photos, strict=True):
        if photo and (owner := owners.setdefault(photo, shot.name)) != shot.name:
            raise SplatlabError(f"{capture.path}: {owner} and {shot.name} both match {photo}.")


class _Convention(NamedTuple):
    """Where tools put a kind of file, and what they call it. Any image extension will do."""

    kind: str
    apart: Sequence[str]  # in the folder `kind` or `kind`s
    beside: Sequence[str]  # in the photo's folder


_MARKED = ("{name}.png", "{name}.mask.png", "{stem}.mask.png", "{stem}_mask.png")
_MASKS = _Convention("mask", ("{stem}", *_MARKED), (*_MARKED, "dynamic_mask_{stem}.png"))
_DEPTHS = _Convention(
    "depth", ("{stem}", "{stem}.npy", "{name}.png", "{name}.npy", "{stem}_depth.png"), ()
)


def find_masks(finder: Finder, names: Sequence[str], photos: Sequence[Path]) -> list[Path | None]:
    """For each photo, named from the finder's root, the mask that some tool's convention gives."""
    return _companions(finder, _MASKS, names, photos, [None] * len(names))


def _companions(
    finder: Finder,
    convention: _Convention,
    names: Sequence[str],
    photos: Sequence[Path | None],
    given: Sequence[str | None],
    own_folder: str | None = None,  # in place of the convention's
) -> list[Path | None]:
    """For each photo the file that the capture names, or else the one that convention does."""
    kind = convention.kind
    named = _locate_largest(finder, [name for name in given if name], own_folder or f"{kind}s")
    places = [own_folder] if own_folder else [f"{kind}s", kind]
    folders = [path for name in places for _, path in finder.sized_folders(name)]
    shared = shared_folders(names)

    def by_convention(name: str, photo: Path) -> Path | None:
        *parents, listed = name.split("/")
        # The photo's subfolder is repeated, with or without the folders that all photos share.
        subfolders = {"/".join([*parents[n:], ""]) for n in range(shared + 1)}
        subfolders = {path for path in subfolders if not path.startswith(("/", "../"))}
        searches = [(folder, subfolders, convention.apart) for folder in folders]
        for folder, prefixes, patterns in [*searches, (photo.parent, {""}, convention.beside)]:
            candidates = {
                prefix + pattern.format(name=last, stem=stem(last))
                for prefix in prefixes
                for pattern in patterns
                for last in (listed, photo.name)
            }
            if found := finder.find_one(folder, candidates, f"The {kind} of {name}"):
                return found
        return None

    found: list[Path | None] = []
    for name, photo, own in zip(names, photos, given, strict=True):
        path = named.get(own) if own else photo and by_convention(name, photo)
        found.append(None if path == photo else path)
    if folders and not any(found) and not named:
        log.warning("No file in %s is named after a photo, so none is used.", folders[0])
    return found


def _locate_largest(finder: Finder, names: Sequence[str], folder: str) -> dict[str, Path]:
    return {
        name: path
        for paths in reversed(finder.locate(names, folder).values())
        for name, path in zip(names, paths, strict=True)
        if path
    }
