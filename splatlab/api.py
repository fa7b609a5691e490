"""Training, loading and saving from Python. Everything here is in the input's coordinates."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from splatlab.config.loader import compose
from splatlab.config.schema import ModelKind, RunConfig
from splatlab.data.scene import Scene
from splatlab.errors import SplatlabError, require
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.ops.screen import NEAR_PLANE
from splatlab.run.cameras import trained_cameras
from splatlab.run.console import console_logging
from splatlab.run.reopen import Trained, reopen
from splatlab.splats.formats import is_splat_file, read_splats, write_ply
from splatlab.splats.formats.placement import Placement, placement_for
from splatlab.splats.gaussians import Gaussians
from splatlab.training.scenes import open_scene

if TYPE_CHECKING:  # loading splats does without Lightning, which takes seconds to import
    from lightning import Callback

    from splatlab.training.run_module import RunModule

_CPU = torch.device("cpu")


class _Photos(NamedTuple):
    cameras: list[Camera]
    names: list[str]
    held_out: list[int]


@dataclass(eq=False)
class Result:
    """What `train` and `load` return. A loaded run reads its scene when its cameras are needed."""

    _gaussians: Gaussians | None = field(repr=False)
    _find_photos: Callable[[], _Photos] = field(repr=False)
    folder: Path | None  # the run's
    metrics: dict[str, Any]  # as in `metrics.json`; empty for a file or an unfinished run
    antialiased: bool  # pass these two to `rasterize` to render exactly as training did
    near: float

    @property
    def gaussians(self) -> Gaussians:
        """On the CPU. The means are float64 if the scene is far from its origin."""
        if self._gaussians is None:
            raise SplatlabError("This run has no splats: it trained model=nerf.")
        return self._gaussians

    @property
    def cameras(self) -> list[Camera]:
        """Of every photo, undistorted and at training size; refined if the run refined them."""
        return self._photos.cameras

    @property
    def photo_names(self) -> list[str]:
        """In the order of `cameras`."""
        return self._photos.names

    @property
    def held_out(self) -> list[int]:
        """The indices of the cameras that were scored, and not trained on."""
        return self._photos.held_out

    @cached_property
    def _photos(self) -> _Photos:
        return self._find_photos()


def train(
    *overrides: str,
    config: RunConfig | None = None,  # from `compose`, in place of overrides
    config_dir: str | Path | None = None,
    callbacks: Sequence["Callback"] = (),
) -> Result:
    """One run, as `splatlab train OVERRIDES` makes it."""
    require(
        all(isinstance(line, str) for line in overrides),
        'Pass each override as a string: train("data.path=garden", "seed=1"), or use config=.',
    )
    require(
        config is None or not (overrides or config_dir),
        "Pass either overrides or config=. compose(overrides, config_dir) makes the latter.",
    )
    from splatlab.run import train as run

    results: list[Result] = []
    has_own_logging = logging.getLogger("splatlab").hasHandlers()
    with nullcontext() if has_own_logging else console_logging():
        metrics = run.train(
            config or compose(overrides, config_dir),
            callbacks=callbacks,
            on_finish=lambda module: results.append(_result_of(module)),
        )
    return replace(results[0], metrics=metrics)


def load(path: str | Path, *overrides: str) -> Result:
    """A run's folder, a checkpoint or a splat file. `data.path=` names a scene that has moved."""
    if is_splat_file(path):
        require(not overrides, f"Overrides are for a run, and {path} holds splats alone.")
        file = read_splats(path)
        gaussians, photos = _in_input(file.gaussians, file.frame), partial(_Photos, [], [], [])
        return Result(gaussians, photos, None, {}, file.antialiased, NEAR_PLANE / file.frame.scale)

    run = reopen(path, overrides)
    folder, model, frame = run.folder, run.config.model, run.checkpoint.frame
    is_finished = folder is not None and folder.metrics.exists()
    # The result may outlive the checkpoint's file, and needs none of the optimizer's state.
    lean = run
    if model.kind is ModelKind.splat:
        poses = {"poses": run.checkpoint.model["poses"]}
        lean = run._replace(checkpoint=replace(run.checkpoint, model=poses))
    return Result(
        _in_input(run.checkpoint.gaussians, frame) if model.kind is ModelKind.splat else None,
        partial(_saved_photos, lean),
        folder.path if folder else None,
        json.loads(folder.metrics.read_bytes()) if folder and is_finished else {},
        model.antialiased,
        NEAR_PLANE / frame.scale,
    )


def save(path: str | Path, gaussians: Gaussians, *, antialiased: bool = False) -> None:
    """Write a PLY, which every command and `model.init_ply` read. It replaces what is at `path`."""
    path = Path(path).expanduser()
    require(path.suffix.lower() == ".ply", f"{path} must be a .ply. `splatlab export` converts it.")
    gaussians = gaussians.map(torch.Tensor.detach)
    finite = gaussians.means[gaussians.means.isfinite().all(1)].cpu()
    require(len(finite) > 0, f"There are no splats to write to {path}.")
    frame = WorldFrame(np.zeros(3), 1.0)
    if finite.dtype == torch.float64:  # the file's float32 may need an offset
        center = finite.median(0).values
        frame = WorldFrame(center.numpy(), 1 / (float((finite - center).norm(dim=1).median()) or 1))
    write_ply(path, Placement().to_training(gaussians, frame), frame, antialiased=antialiased)


def _result_of(module: "RunModule") -> Result:
    config, frame, splats = module.config, module.model.scene.frame, module.gaussians()
    return Result(
        None if splats is None else _in_input(splats, frame),
        partial(_Photos, *_photos_of(module)),
        Path(config.out) if config.out else None,
        {},
        config.model.antialiased,
        NEAR_PLANE / frame.scale,
    )


def _photos_of(module: "RunModule") -> _Photos:
    scene = module.model.scene
    cameras = module.refined_cameras() or [photo.camera for photo in scene.photos]
    return _described(scene, cameras, module.frames())


def _saved_photos(run: Trained) -> _Photos:
    if run.config.model.kind is ModelKind.nerf:
        from splatlab.models.nerf.module import NerfModule

        return _photos_of(NerfModule.from_config(run.config, checkpoint=run.checkpoint))
    scene = open_scene(run.config.data, _CPU, run.checkpoint)
    return _described(scene, trained_cameras(run, scene), [scene.frame] * len(scene.photos))


def _described(scene: Scene, cameras: Sequence[Camera], frames: Sequence[WorldFrame]) -> _Photos:
    moved = []
    for camera, frame in zip(cameras, frames, strict=True):
        pose = np.array(camera.cam_to_world)
        pose[:3, 3] = frame.to_input(camera.center)
        moved.append(replace(camera, cam_to_world=pose))
    return _Photos(moved, [photo.name for photo in scene.photos], list(scene.test_ids))


def _in_input(gaussians: Gaussians, frame: WorldFrame) -> Gaussians:
    """A copy on the CPU."""
    copy = gaussians.map(lambda values: values.detach().to(_CPU, torch.float32, copy=True))
    means = torch.from_numpy(frame.to_input(copy.means.numpy()))
    return copy._replace(
        means=means.float() if placement_for(frame) == Placement() else means,
        log_scales=copy.log_scales - math.log(frame.scale),
    )
