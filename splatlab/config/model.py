"""The settings of the splat model. The defaults are those of gsplat's example trainer."""

import math
from dataclasses import dataclass, field, fields
from enum import Enum

from splatlab.corrections.bilateral_grid import GridConfig
from splatlab.corrections.camera_response import ResponseConfig
from splatlab.corrections.poses import PoseConfig
from splatlab.errors import NOT_NEGATIVE, require, require_within
from splatlab.geometry.sh import MAX_DEGREE
from splatlab.ops.photometric import Color
from splatlab.settings import FIXED, SPLATS, yields_to
from splatlab.splats.seeding import SeedConfig


class Background(Enum):
    auto = "auto"  # `random` if the photos have alpha, else `black`
    black = "black"
    white = "white"
    random = "random"  # a colour for each view in training, and white in evaluation

    def settled(self, has_alpha: bool) -> "Background":
        if self is not Background.auto:
            return self
        return Background.random if has_alpha else Background.black

    @property
    def evaluation_color(self) -> Color:
        """Of one that is settled."""
        return (0.0, 0.0, 0.0) if self is Background.black else (1.0, 1.0, 1.0)


@dataclass
class LearningRates:
    means: float = 1.6e-4  # times the scene's scale
    log_scales: float = 5e-3
    quats: float = 1e-3
    logit_opacities: float = 5e-2
    sh_dc: float = 2.5e-3
    sh_rest: float = 1.25e-4
    means_final_fraction: float = 0.01
    # The last rate of positions is at most so many of the photos' pixels, on a typical surface.
    means_final_pixels: float | None = field(
        default=None, kw_only=True, metadata=yields_to("means_final_fraction")
    )
    means_per_size: float = 0.0  # so many of a splat's own mean scale add to the scene's
    cooldown: float = 0.0  # the last share of the run, over which all rates fall to zero
    beta1: float = 0.9
    beta2: float = 0.999

    def __post_init__(self) -> None:
        for rate in fields(self):
            is_valid = 0 <= (getattr(self, rate.name) or 0) < math.inf
            require(is_valid, f"model.lr.{rate.name} must be finite and not negative.")
        require_within(self, "model.lr", cooldown=(0, 1), beta1=(0, 0.9999), beta2=(0, 0.9999))


@dataclass
class SplatConfig:
    # gsplat's option, which only the stock step has. None: true, if that step runs.
    packed: bool | None = field(default=None, metadata=SPLATS)
    antialiased: bool = field(default=False, metadata=FIXED | SPLATS)
    sh_degree: int = field(default=3, metadata=FIXED | SPLATS)
    # Steps between raising the degree; 0 starts at the full one.
    sh_degree_every: int = field(default=1000, metadata=SPLATS)
    background: Background = Background.auto
    # In training, this share of the background is a random colour, which makes splats opaque.
    background_noise: float = field(default=0.0, metadata=SPLATS | yields_to("background"))
    # Around the training cameras, up to this share of the way to the scene's points stays empty.
    clearance: float = field(default=0.0, metadata=SPLATS)
    # Of a splat's scale, as a share of its distance from that space or from a training camera.
    max_angular_size: float | None = field(default=None, metadata=SPLATS)
    ssim_weight: float = field(default=0.2, metadata=SPLATS)
    depth_weight: float = 0.0
    lr: LearningRates = field(default_factory=LearningRates, metadata=SPLATS)
    # Fused step: Adam's moments of the higher SH in bfloat16.
    half_sh_moments: bool = field(default=False, metadata=SPLATS)
    # Fused step: Adam leaves alone the splats that no view saw.
    visible_only: bool = field(default=False, metadata=SPLATS)
    # Under 300 bytes of training state a splat, in place of about 720. None: where it can.
    compact: bool | None = field(default=False, metadata=SPLATS)
    # Unseen splats skip Adam's steps, and make them up later. None: likewise.
    lazy: bool | None = field(default=False, metadata=SPLATS)
    init_ply: str | None = None  # start from these splats instead of the scene's points
    seeds: SeedConfig = field(default_factory=SeedConfig, metadata=SPLATS)
    # And white balance, for each photo.
    exposure: bool = field(default=False, metadata=FIXED | SPLATS)
    vignetting: bool = field(default=False, metadata=FIXED | SPLATS)  # for each lens
    # Of those two.
    response: ResponseConfig = field(default_factory=ResponseConfig, metadata=SPLATS)
    bilagrid: bool = field(default=False, metadata=FIXED)
    grids: GridConfig = field(default_factory=GridConfig)
    pose_opt: bool = field(default=False, metadata=FIXED)
    poses: PoseConfig = field(default_factory=PoseConfig)

    def __post_init__(self) -> None:
        degree = self.sh_degree
        require(0 <= degree <= MAX_DEGREE, f"model.sh_degree must be 0 to 3, not {degree}.")
        require(self.sh_degree_every >= 0, "model.sh_degree_every must not be negative.")
        require(0 <= self.ssim_weight <= 1, "model.ssim_weight must be between 0 and 1.")
        require_within(self, "model", depth_weight=NOT_NEGATIVE, background_noise=(0, 1))
        require_within(self, "model", clearance=(0, 1), max_angular_size=(1e-3, math.inf))
        require(
            not (self.lazy and self.visible_only),
            "model.lazy makes up the steps that model.visible_only drops: choose one.",
        )

    @property
    def is_packed(self) -> bool:
        return self.packed is not False

    @property
    def keeps_cameras_clear(self) -> bool:
        return bool(self.clearance or self.max_angular_size)
