"""The checkpoint file: tensors and plain types, so that it loads with `weights_only=True`."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatlab.data.messages import listing
from splatlab.data.scene import Scene
from splatlab.errors import SplatlabError, require
from splatlab.files import replacing
from splatlab.geometry.frame import WorldFrame
from splatlab.splats.gaussians import Gaussians

FORMAT = 1  # raise it when older releases could not read the file, and keep reading the old ones


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    model: dict[str, Any]  # the model's `state_dict()`
    totals: dict[str, Any]  # what the run has measured so far
    frame: WorldFrame
    train_photos: list[str]  # in the order of the model's grids and poses

    @property
    def steps_done(self) -> int:
        return self.model["steps_done"]

    @property
    def gaussians(self) -> Gaussians:
        require("splats" in self.model, "This needs splats, and the run trained model=nerf.")
        return Gaussians(*(self.model["splats"][f"params.{name}"] for name in Gaussians._fields))

    def to_plain(self) -> dict[str, Any]:
        frame = {"origin": self.frame.origin.tolist(), "scale": float(self.frame.scale)}
        return {"format": FORMAT, **vars(self), "frame": frame}

    @classmethod
    def from_plain(cls, content: dict[str, Any]) -> "Checkpoint":
        frame = WorldFrame(np.array(content["frame"]["origin"]), content["frame"]["scale"])
        values: dict[str, Any] = content | {"frame": frame}
        return cls(**{field.name: values[field.name] for field in fields(cls)})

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
        """Raise unless `scene` has the photos and poses that this model was trained on."""
        names = train_photo_names(scene)
        differing = sorted(set(names) ^ set(self.train_photos))
        other = f"{scene.reconstruction} is not the scene that the run was trained on"
        require(
            names == self.train_photos,
            f"{other}, or is split differently: only one of them trains on {listing(differing)}.",
        )
        require(self.frame.matches(scene.frame), f"{other}: its cameras stand elsewhere.")


def train_photo_names(scene: Scene) -> list[str]:
    return [scene.photos[index].name for index in scene.train_ids]


def read_config(path: Path) -> dict[str, Any]:
    """Quick at any size, since the tensors stay on disk."""
    content = _load(path)
    with _reading(path):
        return dict(content["config"])


def _load(path: Path) -> dict[str, Any]:
    with _reading(path):
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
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
