"""Name what lies in a scene's folder and is not used, with the setting that would use it."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from splatlab.data.decode import Source
from splatlab.data.finder import Finder, folded, stem
from splatlab.data.messages import counted, listing
from splatlab.data.options import SceneOptions
from splatlab.data.readers.capture import Capture

log = logging.getLogger(__name__)

_MASK_LIKE = re.compile(r"mask|^alphas?$|^mattes?$|^segmentation", re.IGNORECASE)
_DEPTH_LIKE = re.compile(r"depths?(_\d+)?", re.IGNORECASE)
_LAYERS = ("*.alpha.*", "rays_*.dat")  # Instant NGP's separate alpha images and per-pixel rays
_LAYER_NAME = re.compile(r"^dynamic_mask_|[._](mask|alpha|depth)$")


def name_unused(capture: Capture, sources: Sequence[Source], options: SceneOptions) -> None:
    """`sources` are those of the usable photos."""
    folders = sorted({source.color.path.parent for source in sources})
    entries = [entry for root in capture.roots for entry in sorted(root.iterdir())]
    entries = [entry for entry in entries if not entry.name.startswith(".")]
    if layers := sorted(f.name for place in folders for p in _LAYERS for f in place.glob(p)):
        log.warning("These files beside the photos are not used: %s.", listing(layers))
    if capture.path.is_dir():  # a JSON file's frames are often a choice, but a model's are not
        _name_unregistered(capture, folders)
    if options.masks and not options.mask_folder:
        _name_masks(entries, sources)
    if not options.depths:
        has_folder = any(_DEPTH_LIKE.fullmatch(entry.name) for entry in entries)
        if has_folder or any(shot.depth for shot in capture.shots):
            log.info("The scene has depth maps, which data.depths=true would load.")
    elif (fits := capture.path / "depth_params.json").exists():
        log.warning("%s is not read. If the maps hold inverse depth, they cannot be used.", fits)


def _name_unregistered(capture: Capture, folders: Iterable[Path]) -> None:
    names = (*(shot.name for shot in capture.shots), *capture.rejected)
    listed, finder = {stem(folded(name.rpartition("/")[2])) for name in names}, Finder(capture.root)
    others = [
        name
        for folder in folders
        for name in finder.images_in(folder)
        if (key := stem(folded(name))) not in listed
        and stem(key) not in listed
        and not _LAYER_NAME.search(key)
    ]
    if others:
        count = counted(len(others), "photo")
        log.warning("%s has no camera for %s: %s.", capture.path, count, listing(others))


def _name_masks(entries: Sequence[Path], sources: Sequence[Source]) -> None:
    folders = {file.parent for source in sources for file in source.files}
    used = {path for folder in folders for path in (folder, *folder.parents)}
    # The usual folders are looked into, and have a warning of their own.
    kinds = {"masks", "mask", *(_unsized(entry) for entry in entries if entry in used)}
    others = [
        entry.name
        for entry in entries
        if _MASK_LIKE.search(entry.name)
        and _unsized(entry) not in kinds
        and (entry.is_dir() or folded(stem(entry.name)) == "mask")
    ]
    if others:
        log.warning(
            "Not used as masks: %s. data.mask_folder=DIR names a folder with one for each photo, "
            "bright where it is kept.",
            listing(others),
        )


def _unsized(folder: Path) -> str:
    return re.sub(r"_\d+$", "", folded(folder.name))
