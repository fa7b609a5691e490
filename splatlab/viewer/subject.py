"""What the viewer shows. Everything is in training's coordinates, where a scene is about 1 wide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from splatlab.data.pixels import Pixels
from splatlab.data.scene import Scene
from splatlab.geometry.bearings import Bearings
from splatlab.geometry.camera import Camera
from splatlab.run.saved_splats import SavedSplats
from splatlab.splats.renderer import SplatRenderer


@dataclass(frozen=True)
class Photos:
    scene: Scene
    cameras: Sequence[Camera]  # of `scene.photos`, refined if the run refines poses
    pixels: Callable[[int], Pixels]
    grid: int  # training's tiles a side


@dataclass(frozen=True)
class Source:
    """The run or file that `splatlab view` was given."""

    splats: SavedSplats
    overrides: Sequence[str]

    def command(self, name: str, *options: str) -> list[str]:
        return ["splatlab", name, str(self.splats.path), *self.overrides, *options]


@dataclass(frozen=True, eq=False)
class Crop:
    inside: Tensor  # [N] bool


@dataclass(frozen=True)
class Subject:
    """A live run lends one between two steps. Its splats go stale with the next: keep none."""

    title: str
    renderer: SplatRenderer
    bearings: Bearings
    photos: Photos | None = None
    step: int | None = None  # pictures are drawn again when it changes
    notes: tuple[str, ...] = ()
    source: Source | None = None  # None for a live run
    crop: Crop | None = None

    @property
    def cropped_renderer(self) -> SplatRenderer:
        if self.crop is None:
            return self.renderer
        gaussians = self.renderer.gaussians
        logits = gaussians.logit_opacities.where(self.crop.inside.to(gaussians.means.device), -100)
        return replace(self.renderer, gaussians=gaussians._replace(logit_opacities=logits))

    @property
    def on_gpu(self) -> bool:
        return self.renderer.on_gpu

    def within_budget(self, camera: Camera) -> Camera:
        """The same view, small enough to render while someone waits."""
        return self.renderer.within(camera, gpu_side=1920, cpu_side=480)
