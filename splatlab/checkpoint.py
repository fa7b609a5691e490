"""The checkpoint file: tensors and plain types, so that it loads with `weights_only=True`."""

import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatlab.data.digest import SAMPLED_BYTES
from splatlab.data.messages import listing
from splatlab.data.scene import Scene
from splatlab.errors import SplatlabError, require
from splatlab.files import fingerprint, replacing
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.gaussians import Gaussians

log = logging.getLogger(__name__)

FORMAT = 1  # raise it when older releases could not read the file, and keep reading the old ones
_TOLERANCE = 5e-4  # of a camera's numbers: more than writing them as text changes


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    model: dict[str, Any]  # the model's `state_dict()`
    totals: dict[str, Any]  # what the run has measured so far
    frame: WorldFrame
    train_photos: list[str]  # in the order of the model's grids and poses
    photos: dict[str, Any] = field(default_factory=dict)  # from `describe_photos`
    # These two are named as in Lightning's checkpoints, so that each side opens the other's.
    callbacks: dict[str, Any] = field(default_factory=dict)
    state_dict: dict[str, Any] = field(default_factory=dict)  # what a module's subclass adds

    @property
    def steps_done(self) -> int:
        return self.model["steps_done"]

    @property
    def gaussians(self) -> Gaussians:
        require("splats" in self.model, "This needs splats, and the run trained model=nerf.")
        return Gaussians(*(self.model["splats"][f"params.{name}"] for name in Gaussians._fields))

    def to_plain(self) -> dict[str, Any]:
        frame = {"origin": self.frame.origin.tolist(), "scale": float(self.frame.scale)}
        versions = {"format": FORMAT, "pytorch-lightning_version": metadata.version("lightning")}
        return {**versions, **vars(self), "frame": frame}

    @classmethod
    def from_plain(cls, content: dict[str, Any]) -> "Checkpoint":
        frame = WorldFrame(np.array(content["frame"]["origin"]), content["frame"]["scale"])
        values: dict[str, Any] = content | {"frame": frame}
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})

    def write(self, path: Path) -> None:
        """Replace `path` in one step. Raises `OSError`, and then `path` is as it was."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=True) as scratch, scratch.open("wb") as file:
            try:
                torch.save(self.to_plain(), file)
            except RuntimeError as error:  # torch buries the cause when it closes its archive
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = _load(path)
        with _reading(path):
            with zipfile.ZipFile(path) as archive:  # torch writes checksums, but ignores them
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            return cls.from_plain(content)

    def check_scene(self, scene: Scene) -> None:
        """Raise unless `scene` has the cameras that trained this model. Warn of other changes."""
        names = train_photo_names(scene)
        differing = sorted(set(names) ^ set(self.train_photos))
        other = f"{scene.reconstruction} is not the scene that the run was trained on"
        require(
            names == self.train_photos,
            f"{other}, or is split differently: only one of them trains on {listing(differing)}.",
        )
        require(self.frame.matches(scene.frame), f"{other}: its cameras stand elsewhere.")
        if not self.photos:  # as release 0.1.0 saved it
            return

        now = describe_photos(scene)
        pairs = [(name, self.photos[name], now[name]) for name in now if name in self.photos]
        moved = {name for name, a, b in pairs if not _same_camera(a, b)}
        trained = sorted(moved & set(names))
        require(not trained, f"{other}: the pose or lens of {listing(trained)} has changed.")
        changes = {
            "The held-out cameras of %s have changed": moved,
            "The files of %s have changed": {name for name, a, b in pairs if _other_files(a, b)},
            "The scene has gained or lost %s": now.keys() ^ self.photos.keys(),
        }
        for message, photos in changes.items():
            if photos:
                log.warning(f"{message} since the run was saved.", listing(sorted(photos)))


def train_photo_names(scene: Scene) -> list[str]:
    return [scene.photos[index].name for index in scene.train_ids]


def describe_photos(scene: Scene) -> dict[str, Any]:
    """By name, what would show that a photo or its camera has changed.

    Intrinsics are relative to the photo's size, since a run may resume at another.
    """
    described = {}
    for photo in scene.photos:
        source, lens = photo.source, photo.source.stated_lens
        across = np.divide([lens.fx, lens.cx], lens.width)
        down = np.divide([lens.fy, lens.cy], lens.height)
        numbers = [*photo.camera.cam_to_world[:3].flat, *across, *down, *dict(lens.terms).values()]
        layers = filter(None, (source.color, source.mask))
        described[photo.name] = {
            "camera": [float(number) for number in numbers],
            "is_fisheye": lens.is_fisheye,
            "place": "/".join(source.color.path.parts[-2 - photo.name.count("/") :]),
            "size": [int(photo.camera.width), int(photo.camera.height)],
            "files": [fingerprint(layer.path, SAMPLED_BYTES) for layer in layers],
        }
    return described


def _same_camera(then: dict[str, Any], now: dict[str, Any]) -> bool:
    a, b = then["camera"], now["camera"]
    is_same_kind = then.get("is_fisheye") in (None, now["is_fisheye"]) and len(a) == len(b)
    return is_same_kind and np.allclose(a, b, rtol=_TOLERANCE, atol=_TOLERANCE)


def _other_files(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """A reduced copy in another folder, such as `images_2`, is no change."""
    compares = then["size"] == now["size"] or then.get("place") == now["place"]
    return compares and then["files"] != now["files"]


def read_config(path: Path) -> dict[str, Any]:
    """Quick at any size, since the tensors stay on disk."""
    content = _load(path)
    with _reading(path):
        return dict(content["config"])


def _load(path: Path) -> dict[str, Any]:
    # torch maps only files whose path is UTF-8, and Windows cannot replace a mapped file.
    mmap = os.name != "nt" and str(path).encode(errors="replace").decode() == str(path)
    with _reading(path):
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        is_newer = content["format"] > FORMAT
    require(
        not is_newer,
        f"{path} has format {content['format']}, and this splatlab reads up to {FORMAT}. "
        "Upgrade splatlab to open it.",
    )
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise SplatlabError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # an unpickler can raise anything
        raise SplatlabError(f"{path} is damaged, or is not a splatlab checkpoint.") from error
