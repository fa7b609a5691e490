"""View directions of packed splats, with their gradient in the camera centres."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from splatlab.bench.case import Case, Setting, backward
from splatlab.ops.view_directions import PoseGradient, view_directions

# Points, ids and directions forward; the directions' gradient and ids backward.
_BYTES_A_ROW = (12 + 8 + 12) + (12 + 8)


def view_direction_cases(setting: Setting) -> Iterator[Case]:
    rows = 2_000_000 if setting.on_gpu else 20_000
    variants = [v for v in PoseGradient if setting.on_gpu or v is not PoseGradient.cuda]
    for cameras in setting.sizes(gpu=(1, 8, 256), cpu=(1, 8, 256)):
        yield Case(
            "view_directions",
            f"{rows} rows, cameras={cameras}",
            rows * _BYTES_A_ROW,
            partial(_inputs, rows, cameras, setting.device),
            {variant.name: partial(_step, variant) for variant in variants},
        )


def _inputs(rows: int, cameras: int, device: torch.device) -> tuple[Tensor, ...]:
    points = torch.randn(rows, 3, device=device, requires_grad=True)
    centers = torch.randn(cameras, 3, device=device, requires_grad=True)
    sorted_ids = torch.arange(rows, device=device) * cameras // rows
    return points, centers, sorted_ids, torch.randn_like(points)


def _step(
    variant: PoseGradient, points: Tensor, centers: Tensor, ids: Tensor, cotangent: Tensor
) -> tuple[Tensor, ...]:
    return backward(view_directions(points, centers, ids, variant), cotangent, points, centers)
