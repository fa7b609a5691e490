"""A loss with a 31-pixel window and a learnt parameter. It is the same on any grid of tiles.

PYTHONPATH=examples splatlab train +model.losses.wide._target_=wide_window_loss.WideWindowLoss
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splatlab import ImageLoss, Rendering, Target


class WideWindowLoss(ImageLoss, nn.Module):
    """The likelihood of the blurred error under a Laplace distribution, whose width is learnt."""

    names = ("wide",)
    reach = 15  # pixels from the window's centre to its edge; the tiles' halo follows
    lr = 0.01

    def __init__(self, weight: float = 0.01) -> None:
        super().__init__()
        self.weight = weight
        self.log_width = nn.Parameter(torch.tensor(-3.0))

    def pixel_terms(self, rendering: Rendering, target: Target) -> list[Tensor]:
        rendered, photo = target.images(rendering)
        error = (rendered - photo).permute(2, 0, 1)
        if target.photo.mask is not None:
            error = error * target.photo.mask
        blurred = F.avg_pool2d(error, 2 * self.reach + 1, stride=1, padding=self.reach)
        surprise = blurred.abs().mean(0) / self.log_width.exp() + self.log_width
        return [self.weight * target.pixel_weight * surprise]
