"""L1 + SSIM of a rendering against an 8-bit photo, with its gradient."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from splatlab.bench.case import Case, Setting
from splatlab.geometry.camera import Box
from splatlab.losses import PhotometricLoss, Target
from splatlab.ops.photometric import Photo
from splatlab.ops.screen import Rendering

# The colours and the photo in; the gradients of colour and alpha out.
_BYTES_A_PIXEL = (12 + 3) + (12 + 4)


def photometric_cases(setting: Setting) -> Iterator[Case]:
    variants = ["cuda", "torch"] if setting.on_gpu else ["torch"]
    for width, height in setting.sizes(gpu=((1297, 840), (5187, 3361)), cpu=((96, 96),)):
        yield Case(
            "photometric",
            f"{width}×{height}",
            width * height * _BYTES_A_PIXEL,
            partial(_inputs, width, height, setting.device),
            {name: partial(_step, PhotometricLoss(0.2, name == "cuda")) for name in variants},
        )


def _inputs(width: int, height: int, device: torch.device) -> tuple[Rendering, Target]:
    rgb = torch.rand(height, width, 3, device=device)
    photo = Photo((256 * torch.rand_like(rgb)).byte(), None, None, (0.0, 0.0, 0.0))
    weight = 1 / (width * height)
    target = Target(photo, None, Box(0, 0, width, height), weight, weight, 0.0)
    return Rendering(rgb, torch.ones(height, width, device=device)), target


def _step(loss: PhotometricLoss, rendering: Rendering, target: Target) -> tuple[Tensor]:
    return (loss.differentiate(rendering, target, rendering.rgb.new_zeros(2)).rgb,)
