"""A network that learns each training photo's appearance, so that the splats need not.

PYTHONPATH=examples splatlab train +model.corrections.look._target_=appearance_network.Appearance
"""

import torch
from torch import Tensor, nn


class Appearance(nn.Module):
    """Predicts a gain and an offset for each pixel, from its place and its photo's code."""

    lr = 0.003

    def __init__(self, features: int = 8, width: int = 32) -> None:
        super().__init__()
        self.features = features
        self.hidden, self.output = nn.Linear(features + 2, width), nn.Linear(width, 6)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)  # it starts as the identity

    def setup(self, photos: int) -> None:
        self.codes = nn.Embedding(photos, self.features)

    def forward(self, rgb: Tensor, photo: Tensor, xy: Tensor) -> Tensor:
        """Colours `[..., 3]`, their photos' indices `[...]`, and places `[..., 2]` in 0..1."""
        inputs = torch.cat([self.codes(photo), 2 * xy - 1], -1)
        gain, offset = self.output(self.hidden(inputs).relu()).chunk(2, -1)
        return rgb * (1 + gain) + 0.1 * offset
