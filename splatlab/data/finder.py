"""Find the files that a capture names, though it was made on another system or moved since."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from splatlab.data.images import HEIF_SUFFIXES, UNREAD_SUFFIXES
from splatlab.data.readers.capture import shared_folders
from splatlab.data.readers.text import decode_text
from splatlab.errors import SplatlabError

READABLE = {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".ppm", ".pgm"}
READABLE |= set(HEIF_SUFFIXES)


def stem(name: str) -> str:
    """`name` without its extension, if that is an image's: "frame.001" has none."""
    base, dot, extension = name.rpartition(".")
    return base if dot and f".{extension.lower()}" in READABLE | UNREAD_SUFFIXES else name


class Finder:
    """Looks names up in folder listings, each read once."""

    def __init__(self, root: Path, *other_roots: Path) -> None:
        self.root, self._roots = root, (root, *other_roots)
        self._listings: dict[Path, _Listing] = {}

    def locate(
        self, names: Sequence[str], folder: str, *, only: bool = False
    ) -> dict[int, list[Path | None]]:
        """The files for `names` at each size present: 1 for `folder`, and K for `folder_K`.

        Names may also start from the root, unless `only` is set.
        Only leading folders that all names share may be dropped, as when they are paths on the
        machine that made the capture. So `cam0/0.png` is never taken for `cam1/0.png`.
        """
        parts = [name.split("/") for name in names]
        best: dict[int, list[Path | None]] = {}
        places = self.sized_folders(folder) + ([] if only else [(1, root) for root in self._roots])
        for dropped in range(shared_folders(names) + 1):
            tails = ["/".join(part[dropped:]) for part in parts]
            for factor, place in places:
                if factor not in best or not all(best[factor]):
                    found = [self.find(place, tail) for tail in tails]
                    if sum(map(bool, found)) > sum(map(bool, best.get(factor, []))):
                        best[factor] = found
        return dict(sorted(best.items()))

    def sized_folders(self, folder: str) -> list[tuple[int, Path]]:
        """`folder` and its reduced copies `folder_K`, the largest first."""
        found = []
        for place in dict.fromkeys(Path(os.path.normpath(root / folder)) for root in self._roots):
            pattern = re.compile(re.escape(folded(place.name)) + r"(?:_([1-9][0-9]{0,3}))?")
            found += sorted(
                (int(match[1] or 1), place.parent / name)
                for key, names in self._listing(place.parent).folders.items()
                if (match := pattern.fullmatch(key))
                for name in names
            )
        return sorted(found, key=lambda sized: sized[0])

    def images_in(self, folder: Path) -> list[str]:
        """Their names, sorted, without hidden files."""
        names = (name for names in self._listing(folder).images.values() for name in names)
        return sorted(name for name in names if not name.startswith("."))

    def folders_with(self, names: Sequence[str]) -> list[Path]:
        """The roots' subfolders that hold all these files, by their exact names."""
        folders = (folder for root in self._roots for folder in sorted(root.glob("*/")))
        return [folder for folder in folders if all((folder / name).is_file() for name in names)]

    def find(self, folder: Path, name: str) -> Path | None:
        """The file of that name; failing that, in other letter case, then other extension."""
        *parents, last = name.split("/")
        if parents[:1] == [""]:
            folder = Path("/")
        for part in filter(None, parents):
            options = [part] if part == ".." else self._listing(folder).folders.get(folded(part))
            if not options:
                return None
            folder = folder / _choose(part, options, folder)
        listing = self._listing(folder)
        options = listing.files.get(folded(last)) or listing.images.get(folded(stem(last)))
        # A conversion comes before the HEIC file that it was made from.
        if options and last not in options:
            options = [o for o in options if not o.lower().endswith(HEIF_SUFFIXES)] or options
        return folder / _choose(last, options, folder) if options else None

    def find_one(self, folder: Path, names: Iterable[str], what: str) -> Path | None:
        """The only one that exists of several names."""
        found = sorted({path for name in names if (path := self.find(folder, name))})
        if len(found) > 1:
            raise SplatlabError(f"{what} could be {found[0]} or {found[1]}. Remove one.")
        return found[0] if found else None

    def _listing(self, folder: Path) -> "_Listing":
        if folder not in self._listings:
            self._listings[folder] = _Listing(folder)
        return self._listings[folder]


class _Listing:
    """A folder's entries by folded name, and its images by folded stem."""

    def __init__(self, folder: Path) -> None:
        self.folders: dict[str, list[str]] = {}
        self.files: dict[str, list[str]] = {}
        self.images: dict[str, list[str]] = {}
        try:
            entries = list(os.scandir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return
        for entry in entries:
            key = folded(entry.name)
            if entry.is_dir():
                self.folders.setdefault(key, []).append(entry.name)
            elif entry.is_file():
                self.files.setdefault(key, []).append(entry.name)
                if key[len(stem(key)) :] in READABLE:
                    self.images.setdefault(stem(key), []).append(entry.name)


def folded(name: str) -> str:
    """Equal for names that differ in letter case, or in how their accents are encoded."""
    if not name.isascii():
        name = decode_text(name.encode(errors="surrogateescape"))
        for code_page in ("cp1252", "latin-1"):  # UTF-8 that went through Windows: "Ã©" for "é"
            with suppress(UnicodeError):
                name = name.encode(code_page).decode()
        name = unicodedata.normalize("NFC", name)
    return name.casefold()


def _choose(wanted: str, options: list[str], folder: Path) -> str:
    if wanted in options:
        return wanted
    if len(options) > 1:
        first, second = sorted(options)[:2]
        raise SplatlabError(f"{wanted} could be {folder / first} or {folder / second}. Remove one.")
    return options[0]
