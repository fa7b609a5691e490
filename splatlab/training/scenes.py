"""The scene that a config names."""

import logging
from contextlib import suppress
from dataclasses import replace

import torch
from PIL import Image

from splatlab.checkpoint import Checkpoint, train_photo_names
from splatlab.config.schema import DataConfig
from splatlab.data.demo import demo_scene
from splatlab.data.load import load_scene
from splatlab.data.scene import Scene
from splatlab.errors import SplatlabError

log = logging.getLogger(__name__)


def with_demo_size(data: DataConfig, device: torch.device) -> DataConfig:
    """The demo's size follows the device. Stated, it stays when the run moves to another."""
    if data.path is not None:
        return data
    photos = sorted((demo_scene(data.demo, device.type == "cuda") / "images").glob("*.png"))
    with Image.open(photos[0]) as photo:
        return replace(data, demo=replace(data.demo, views=len(photos), size=photo.width))


def find_scene(
    data: DataConfig,
    device: torch.device,
    checkpoint: Checkpoint | None,
    prefix: str = "",  # of this scene's photos' names in the checkpoint
) -> Scene:
    if data.path is None:
        data = replace(data, path=str(demo_scene(data.demo, device.type == "cuda")))
    if checkpoint is None:
        return load_scene(data)
    trained = [name for name in checkpoint.train_photos if name.startswith(prefix)]

    def is_the_runs(scene: Scene) -> bool:
        names = [prefix + name for name in train_photo_names(scene)]
        return names == trained and (bool(prefix) or checkpoint.frame.matches(scene.frame))

    try:
        scene = load_scene(data)
    except SplatlabError as error:
        raise SplatlabError(f"{error}\nIf the scene has moved, name it with data.path=.") from error
    with suppress(SplatlabError):
        if not is_the_runs(scene) and is_the_runs(old := load_scene(data, as_released=True)):
            log.warning("The run keeps the photos and the split that splatlab 0.1.0 gave it.")
            return old
    return scene


def open_scene(data: DataConfig, device: torch.device, checkpoint: Checkpoint | None) -> Scene:
    scene = find_scene(data, device, checkpoint)
    if checkpoint is not None:
        checkpoint.check_scene(scene)
    return scene
