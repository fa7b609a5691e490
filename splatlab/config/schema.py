"""Every setting of a run. These dataclasses, and those they hold, define keys and defaults."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from splatlab.config.model import SplatConfig
from splatlab.data.coarse import CoarseToFine
from splatlab.data.demo import DemoOptions
from splatlab.data.options import SceneOptions
from splatlab.data.rays.options import RayOptions
from splatlab.data.tiling import ExactTiling, Tiling
from splatlab.errors import AT_LEAST_ONE, require, require_within
from splatlab.nerf.config import NerfConfig
from splatlab.ops.variants import KernelConfig, Preset, Step
from splatlab.settings import FIXED, INCIDENTAL, NERF, OPTION, SPLATS, STEPS
from splatlab.splats.strategies.base import Strategy
from splatlab.splats.strategies.default import DefaultStrategy


@dataclass
class DataConfig(SceneOptions):
    grid: int | str = field(default=1, metadata=SPLATS)  # N×N tiles, or "auto"
    batch_size: int = field(default=1, metadata=SPLATS)
    memory_budget_gib: float | None = None  # of the GPU; None: all that is free
    # The training photos stay on the GPU, for as long as the budget has room for them.
    # None: with the fused step, on one GPU.
    photos_on_gpu: bool | None = field(default=False, metadata=SPLATS)
    coarse: CoarseToFine = field(default_factory=CoarseToFine, metadata=SPLATS)
    # The scene where `path` is None.
    demo: DemoOptions = field(default_factory=DemoOptions, metadata=FIXED)
    more_paths: list[str] = field(default_factory=list)  # model=nerf: further scenes, a field each
    rays: RayOptions = field(default_factory=RayOptions, metadata=NERF)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.path != "", "data.path is empty. Leave it out to train the demo scene.")
        require(
            self.grid == "auto" or (isinstance(self.grid, int) and self.grid >= 1),
            f"data.grid must be 1 or more, or auto, not {self.grid!r}.",
        )
        require(self.batch_size >= 1, f"data.batch_size must be 1 or more, not {self.batch_size}.")
        budget = self.memory_budget_gib
        require(budget is None or 0 < budget < math.inf, "data.memory_budget_gib must be above 0.")


class ModelKind(Enum):
    splat = "splat"
    nerf = "nerf"


@dataclass
class ModelConfig(SplatConfig):
    """A NeRF takes the background, the depth weight and the corrections from here."""

    kind: ModelKind = field(default=ModelKind.splat, metadata=FIXED | OPTION)
    losses: dict[str, Any] = field(default_factory=dict)  # further ones, each with a `_target_`
    corrections: dict[str, Any] = field(default_factory=dict)  # likewise

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_targets("model.losses", self.losses)
        _require_targets("model.corrections", self.corrections)


class Accelerator(Enum):
    auto = "auto"
    cpu = "cpu"
    gpu = "gpu"
    cuda = "cuda"  # the same as `gpu`


@dataclass
class TrainerConfig:
    """Intervals count optimizer steps, and 0 means never."""

    max_steps: int = field(default=30_000, metadata=STEPS)
    nominal_steps: int | None = 30_000  # the length that schedules are stated for; None pins them
    accelerator: Accelerator = Accelerator.auto
    devices: int = 1  # on each node; they share a photo's tiles
    num_nodes: int = 1
    share_gpu: bool = False  # a node's ranks all use one GPU, through gloo: for testing
    val_check_interval: int = field(default=5000, metadata=STEPS)
    # The host waits for the device this often, and no more.
    log_every: int = field(default=100, metadata=STEPS)
    checkpoint_every: int = field(default=0, metadata=STEPS | INCIDENTAL)
    checkpoint_minutes: float = field(default=5.0, metadata=INCIDENTAL)
    initial_scores: bool = False  # also score the model before the first step
    color_corrected_scores: bool = False  # also without model.bilagrid, to compare with it
    pose_fitted_scores: bool = True  # with model.pose_opt; each held-out photo takes 200 steps
    protocol: str = "splatlab"  # of the scores; or 3dgs or nerfbaselines
    lpips: str | None = None  # alex or vgg: also score the finished run by LPIPS
    save: bool = True  # False writes no checkpoint, PLY or renders

    def __post_init__(self) -> None:
        for name in ("max_steps", "val_check_interval", "checkpoint_every", "checkpoint_minutes"):
            value = getattr(self, name)
            require(value >= 0, f"trainer.{name} must be 0 or more, not {value}.")
        counts = ("nominal_steps", "log_every", "devices", "num_nodes")
        require_within(self, "trainer", **dict.fromkeys(counts, AT_LEAST_ONE))
        require(
            self.protocol in ("splatlab", "3dgs", "nerfbaselines"),
            f"trainer.protocol must be splatlab, 3dgs or nerfbaselines, not {self.protocol}.",
        )
        require(
            self.lpips in (None, "alex", "vgg"),
            f"trainer.lpips must be alex or vgg, not {self.lpips}.",
        )

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes


class LoggerBackend(Enum):
    wandb = "wandb"  # and metrics.csv
    tensorboard = "tensorboard"  # and metrics.csv
    csv = "csv"


class WandbMode(Enum):
    auto = "auto"  # online when logged in, unless wandb's own settings say otherwise
    offline = "offline"


@dataclass
class LoggerConfig:
    """All but `backend` are wandb's."""

    backend: LoggerBackend = LoggerBackend.wandb
    mode: WandbMode = WandbMode.auto
    project: str | None = None  # by default $WANDB_PROJECT, or "splatlab"
    entity: str | None = None
    name: str | None = None  # by default the run folder's
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    id: str | None = None  # drawn when the run starts, and kept when it resumes
    renders: int = 4  # held-out views to show at each validation
    ply: bool = False  # also log splats.ply, as an artifact

    def __post_init__(self) -> None:
        require(self.renders >= 0, f"logger.renders must be 0 or more, not {self.renders}.")


class Equal(Enum):
    steps = "steps"
    pixels = "pixels"


@dataclass
class RunConfig:
    recipe: str = field(default="auto", metadata=FIXED)
    seed: int = field(default=0, metadata=FIXED)
    out: str | None = field(default=None, metadata=INCIDENTAL)
    overwrite: bool = field(default=False, metadata=INCIDENTAL)  # replace the run that `out` holds
    resume: str | None = None
    # A run whose settings to take, from step 0.
    repeat: str | None = field(default=None, metadata=INCIDENTAL)
    # What `tiling=per_tile` keeps equal to a run on whole photos.
    equal: Equal | None = field(default=None, metadata=SPLATS)
    profile: bool = False
    viewer: bool = field(default=False, metadata=INCIDENTAL)  # follow the run in a browser
    viewer_host: str = field(default="127.0.0.1", metadata=INCIDENTAL)
    # By default 8080, or a free one if that is taken.
    viewer_port: int | None = field(default=None, metadata=INCIDENTAL)
    data: DataConfig = field(default_factory=DataConfig)
    tiling: Tiling = field(default_factory=ExactTiling, metadata=SPLATS)
    model: ModelConfig = field(default_factory=ModelConfig)
    strategy: Strategy = field(default_factory=DefaultStrategy, metadata=SPLATS)
    nerf: NerfConfig = field(default_factory=NerfConfig, metadata=NERF)
    kernels: KernelConfig = field(default_factory=KernelConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig, metadata=INCIDENTAL)
    callbacks: dict[str, Any] = field(default_factory=dict)  # Lightning's, each with a `_target_`

    def __post_init__(self) -> None:
        if self.model.packed and not self._pins_stock_step():
            self.model.packed = None  # which does the same, and claims nothing of the fused step
        _require_targets("callbacks", self.callbacks)
        require(0 <= self.seed < 2**63, f"seed must be from 0 to 2⁶³ − 1, not {self.seed}.")
        for name in ("out", "resume", "repeat"):
            require(getattr(self, name) != "", f"{name} is empty. Name a folder, or leave it out.")
        if self.model.kind is ModelKind.nerf:
            for name in ("init_ply", "losses"):
                require(
                    not getattr(self.model, name), f"model.{name} is for splats, not model=nerf."
                )
            require(not self.viewer, "viewer=true shows splats, not model=nerf.")
        else:
            require(not self.data.more_paths, "data.more_paths needs model=nerf.")
        require(
            self.data.depths or not self.model.depth_weight,
            "model.depth_weight needs depth maps: set data.depths=true, on a scene that has them.",
        )
        if self.trainer.ranks > 1:
            require(
                self.model.kind is ModelKind.splat,
                "model=nerf trains on one device: several share a photo's tiles, and it has none. "
                "Set trainer.devices=1 and trainer.num_nodes=1.",
            )
            require(
                self.tiling.views_per_photo(2) == 1,
                "Several devices share the tiles of one update, and tiling=per_tile makes an "
                "update of each. Use tiling=exact, or trainer.devices=1 and trainer.num_nodes=1.",
            )

    def _pins_stock_step(self) -> bool:
        kernels, on_cpu = self.kernels, self.trainer.accelerator is Accelerator.cpu
        is_implied = on_cpu or kernels.preset is Preset.stock or kernels.pose is not None
        is_stock = kernels.step is Step.stock if kernels.step else is_implied
        return is_stock and self.model.kind is ModelKind.splat


def _require_targets(key: str, nodes: dict[str, Any]) -> None:
    """None turns off a node that a file has set."""
    for name, node in nodes.items():
        require(
            node is None or (isinstance(node, dict) and "_target_" in node),
            f"{key}.{name} needs a _target_ that names its class.",
        )
