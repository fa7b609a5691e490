"""The scene that a config names."""

from dataclasses import replace

import torch
from PIL import Image

from splatlab.checkpoint import Checkpoint
from splatlab.config.schema import DataConfig
from splatlab.data.demo import demo_scene
from splatlab.data.load import load_scene
from splatlab.data.scene import Scene
from splatlab.errors import SplatlabError


def with_demo_size(data: DataConfig, device: torch.device) -> DataConfig:
    """The demo's size follows the device. Stated, it stays when the run moves to another."""
    if data.path is not None:
        return data
    photos = list((demo_scene(data.demo, device.type == "cuda") / "images").glob("*.png"))
    with Image.open(photos[0]) as photo:
        return replace(data, demo=replace(data.demo, views=len(photos), size=photo.width))


def find_scene(data: DataConfig, device: torch.device, may_have_moved: bool) -> Scene:
    if data.path is None:
        data = replace(data, path=str(demo_scene(data.demo, device.type == "cuda")))
    try:
        return load_scene(data)
    except SplatlabError as error:
        if not may_have_moved:
            raise
        raise SplatlabError(f"{error}\nIf the scene has moved, name it with data.path=.") from error


def open_scene(data: DataConfig, device: torch.device, checkpoint: Checkpoint | None) -> Scene:
    scene = find_scene(data, device, may_have_moved=checkpoint is not None)
    if checkpoint is not None:
        checkpoint.check_scene(scene)
    return scene
