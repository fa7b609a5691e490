"""One scene's NeRF: its box, its field, and the way that rays march through it."""

import torch
from torch import Tensor, nn

from splatlab.nerf.bounds import SceneBox
from splatlab.nerf.config import Marching, NerfConfig
from splatlab.nerf.field import Numerics, RadianceField
from splatlab.nerf.marcher import Marched, Marcher
from splatlab.nerf.occupancy import OccupancyMarcher
from splatlab.nerf.proposal import ProposalMarcher

_RAYS_AT_ONCE = {"cuda": 2**17, "cpu": 2**11}


class SceneField(nn.Module):
    """Rays and depths are in the scene's training frame."""

    center: Tensor
    half_side: Tensor

    def __init__(
        self,
        config: NerfConfig,
        box: SceneBox,
        marching: Marching,  # not `auto`
        numerics: Numerics,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.bounded, self.marching = box.bounded, marching
        self.register_buffer("center", torch.tensor(box.center, dtype=torch.float32))
        self.register_buffer("half_side", torch.tensor(box.half_side, dtype=torch.float32))
        self.field = RadianceField(config.field, box.bounded, numerics)
        kind = OccupancyMarcher if marching is Marching.occupancy else ProposalMarcher
        self.marcher: Marcher = kind(config, box.bounded, device.type == "cuda", numerics)
        self.rays_at_once = config.render_rays or _RAYS_AT_ONCE[device.type]
        self.to(device)

    def forward(
        self, origins: Tensor, directions: Tensor, step: int | None = None, with_depth: bool = False
    ) -> Marched:
        """With a `step`, samples are jittered and the marcher learns."""
        origins = (origins - self.center) / self.half_side
        marched: Marched = self.marcher(self.field, origins, directions, step, with_depth)
        if marched.depth is None:
            return marched
        return marched._replace(depth=marched.depth * self.half_side)
