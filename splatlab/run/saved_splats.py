"""The splats of a run or of a splat file, with the scene that they show if it is at hand."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from splatlab.config.loader import compose
from splatlab.config.schema import RunConfig
from splatlab.data.load import load_scene
from splatlab.data.scene import Scene
from splatlab.errors import SplatlabError, require
from splatlab.geometry.bearings import COLMAP_UP, Bearings, from_cameras, from_splats
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.ops.photometric import Color
from splatlab.run.cameras import trained_cameras
from splatlab.run.reopen import Trained, reopen
from splatlab.splats.formats import is_splat_file, read_splats
from splatlab.splats.formats.placement import Transform, load_placement
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.renderer import SplatRenderer
from splatlab.training.device import choose_device
from splatlab.training.scenes import open_scene

NO_SCENE = "A splat file has none: name its scene with data.path=DIR."
UP_IS_A_GUESS = "With no cameras, up is a guess: --up sets it."
_FILE_SETTINGS = (
    "data.",
    "kernels",
    "trainer.accelerator",
    "model.background",
    "model.antialiased",
)


@dataclass(frozen=True)
class SavedSplats:
    """Splats and cameras are in the training coordinates of `frame`, and on the CPU."""

    path: Path
    config: RunConfig
    gaussians: Gaussians
    frame: WorldFrame
    antialiased: bool
    run: Trained | None = None  # None for a file
    transform: Transform | None = None  # that an export has applied to the file
    scene: Scene | None = None
    cameras: list[Camera] = field(default_factory=list)  # of the photos, refined if the run did so
    why_no_scene: str = NO_SCENE

    @property
    def name(self) -> str:
        folder = self.run.folder if self.run else None
        return folder.path.name if folder else self.path.stem

    @property
    def device(self) -> torch.device:
        return choose_device(self.config.trainer.accelerator)

    @property
    def step(self) -> int | None:
        return self.run.checkpoint.steps_done if self.run else None

    @property
    def background(self) -> Color:
        has_alpha = self.scene is not None and self.scene.has_alpha
        return self.config.model.background.settled(has_alpha).evaluation_color

    @property
    def knows_up(self) -> bool:
        return self.scene is not None or bool(self.transform and self.transform.is_upright)

    def required_scene(self, purpose: str) -> Scene:
        if self.scene is None:
            raise SplatlabError(f"{purpose} needs the cameras. {self.why_no_scene}")
        return self.scene

    def renderer(self, gaussians: Gaussians | None = None) -> SplatRenderer:
        """Of these splats, or of others with the same settings."""
        return SplatRenderer.on(
            self.device,
            self.gaussians if gaussians is None else gaussians,
            self.antialiased,
            self.config.kernels,
            self.background,
        )

    def bearings(self, up: Sequence[float] | None = None) -> Bearings:
        stated = None if up is None else np.array(up)
        if self.scene is not None:
            return scene_bearings(self.scene, self.cameras, stated)
        if stated is None and self.knows_up:
            stated = COLMAP_UP
        origin = np.zeros(3) if self.run else np.array(load_placement(self.path).offset)
        return from_splats(self.gaussians.means, self.frame.to_training(origin), stated)


def whole_photos(scene: Scene, cameras: Sequence[Camera]) -> dict[str, Camera]:
    """One camera for each photo as it was taken, though training cuts a wide one into views."""
    return {
        photo.shot: replace(camera, cam_to_world=camera.cam_to_world @ photo.view_to_shot.T)
        for photo, camera in zip(scene.photos, cameras, strict=True)
    }


def scene_bearings(
    scene: Scene, cameras: Sequence[Camera], up: np.ndarray | None = None
) -> Bearings:
    return from_cameras(list(whole_photos(scene, cameras).values()), scene.points, up)


def open_splats(path: str | Path, overrides: Sequence[str] = ()) -> SavedSplats:
    """`path` is a run folder, a checkpoint or a splat file."""
    if is_splat_file(path):
        return _open_file(Path(path), overrides)
    return splats_of_run(Path(path), reopen(path, overrides))


def splats_of_run(path: Path, run: Trained) -> SavedSplats:
    config, checkpoint = run.config, run.checkpoint
    splats = SavedSplats(
        path, config, checkpoint.gaussians, checkpoint.frame, config.model.antialiased, run
    )
    try:
        scene = open_scene(config.data, torch.device("cpu"), checkpoint)
    except SplatlabError as error:
        return replace(splats, why_no_scene=str(error))
    return replace(splats, scene=scene, cameras=trained_cameras(run, scene))


def _open_file(path: Path, overrides: Sequence[str]) -> SavedSplats:
    for override in overrides:
        require(
            override.startswith(_FILE_SETTINGS),
            f"A splat file has no settings such as {override}. It takes data.path=DIR and "
            f"the other data keys, and {', '.join(_FILE_SETTINGS[1:])}.",
        )
    config = compose(["trainer.accelerator=auto", *overrides])
    scene = None if config.data.path is None else load_scene(config.data)
    gaussians, frame, antialiased, transform = read_splats(path, scene.frame if scene else None)
    if any(override.startswith("model.antialiased") for override in overrides):
        antialiased = config.model.antialiased
    cameras = [photo.camera for photo in scene.photos] if scene else []
    return SavedSplats(path, config, gaussians, frame, antialiased, None, transform, scene, cameras)
