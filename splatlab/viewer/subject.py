"""What the viewer shows. Everything is in training's coordinates, where a scene is about 1 wide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from splatlab.data.pixels import Pixels
from splatlab.data.scene import Scene
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.camera import Camera
from splatlab.splats.renderer import SplatRenderer


@dataclass(frozen=True)
class Photos:
    scene: Scene
    cameras: Sequence[Camera]  # of `scene.photos`, refined if the run refines poses
    pixels: Callable[[int], Pixels]
    grid: int  # training's tiles a side


@dataclass(frozen=True)
class Subject:
    """A live run lends one between two steps. Its splats go stale with the next: keep none."""

    title: str
    renderer: SplatRenderer
    bearings: Bearings
    photos: Photos | None = None
    step: int | None = None  # pictures are drawn again when it changes
    notes: tuple[str, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return self.renderer.gaussians.means.is_cuda

    def within_budget(self, camera: Camera) -> Camera:
        """The same view, small enough to render while someone waits."""
        return self.renderer.within(camera, gpu_side=1920, cpu_side=480)
