"""Train 3D Gaussian splats in tiles. The names here are public, and load when first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splatlab.api import Result, load, save, train
    from splatlab.config.loader import compose
    from splatlab.corrections.base import Correction
    from splatlab.data.array_scene import write_scene
    from splatlab.errors import SplatlabError
    from splatlab.geometry.camera import Camera
    from splatlab.losses import ImageLoss, Target
    from splatlab.models.nerf.module import NerfModule
    from splatlab.models.splat.data_module import TileDataModule
    from splatlab.models.splat.module import SplatModule
    from splatlab.ops.screen import Rendering
    from splatlab.splats.gaussians import Gaussians
    from splatlab.splats.rasterize import rasterize
    from splatlab.splats.state import SplatState
    from splatlab.splats.statistics import Statistic
    from splatlab.splats.strategies.base import StepContext, Strategy

__version__ = "0.2.0"
__all__ = [
    "Camera",
    "Correction",
    "Gaussians",
    "ImageLoss",
    "NerfModule",
    "Rendering",
    "Result",
    "SplatModule",
    "SplatState",
    "SplatlabError",
    "Statistic",
    "StepContext",
    "Strategy",
    "Target",
    "TileDataModule",
    "compose",
    "load",
    "rasterize",
    "save",
    "train",
    "write_scene",
]

_MODULES = {
    "Camera": "geometry.camera",
    "Correction": "corrections.base",
    "Gaussians": "splats.gaussians",
    "ImageLoss": "losses",
    "NerfModule": "models.nerf.module",
    "Rendering": "ops.screen",
    "Result": "api",
    "SplatModule": "models.splat.module",
    "SplatState": "splats.state",
    "SplatlabError": "errors",
    "Statistic": "splats.statistics",
    "StepContext": "splats.strategies.base",
    "Strategy": "splats.strategies.base",
    "Target": "losses",
    "TileDataModule": "models.splat.data_module",
    "compose": "config.loader",
    "load": "api",
    "rasterize": "splats.rasterize",
    "save": "api",
    "train": "api",
    "write_scene": "data.array_scene",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'splatlab' has no attribute {name!r}")
        return getattr(importlib.import_module(f"splatlab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
