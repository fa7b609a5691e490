"""The bilateral grid's slice and total variation, beside fused-bilagrid where it is installed."""

import importlib
import itertools
import logging
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from splatlab import bilagrid
from splatlab.bench.case import Case, Setting, backward
from splatlab.bench.results import PEER
from splatlab.data.demo import DemoOptions, demo_scene
from splatlab.errors import SplatlabError
from splatlab.ops.bilagrid import reference

_Shape = tuple[int, int, int]  # a grid's width, height and levels

_GRIDS = ((16, 16, 8), (8, 8, 4))
_GPU_IMAGES = ((600, 600), (1440, 1080), (4000, 3000))
_CPU_IMAGES = ((60, 60), (144, 108), (400, 300))

log = logging.getLogger(__name__)


class _Pixels(NamedTuple):
    rgb: Tensor  # [1, H, W, 3]
    xy: Tensor | None  # [1, H, W, 2]; None is the regular lattice
    grid_index: Tensor  # [1], the one grid
    cotangent: Tensor  # like rgb


def slice_cases(setting: Setting) -> Iterator[Case]:
    """Gradients go to the grid and the colours, as in training, and not to the coordinates."""
    photo, peer = _photo(setting), _peer(setting)
    for random_xy, shape, (width, height), content in itertools.product(
        (False, True),
        _GRIDS,
        setting.sizes(gpu=_GPU_IMAGES, cpu=_CPU_IMAGES),
        ("photo", "noise"),
    ):
        grid = _grids(1, shape, setting.device)
        variants: dict[str, Callable[..., object]] = {}
        if setting.on_gpu:
            variants["cuda"] = partial(_slice, bilagrid, _module(bilagrid, grid))
        if peer:
            variants[PEER] = partial(_slice, peer, _module(peer, grid))
            variants[f"{PEER} direct"] = partial(_slice_directly, _module(peer, grid))
        variants["torch"] = partial(_slice_reference, grid)
        source = photo if content == "photo" else None
        yield Case(
            "slice_random" if random_xy else "slice_regular",
            f"{'x'.join(map(str, shape))} {width}x{height} {content}",
            width * height * (24 + 36 + 16 * random_xy),
            partial(_pixels, source, width, height, random_xy, setting.device),
            variants,
        )


def total_variation_cases(setting: Setting) -> Iterator[Case]:
    losses: dict[str, Callable[[Tensor], Tensor]] = {}
    if setting.on_gpu:
        losses["cuda"] = bilagrid.total_variation_loss
    if peer := _peer(setting):
        losses[PEER] = peer.total_variation_loss
    losses["torch"] = reference.total_variation
    counts = setting.sizes(gpu=(250, 600, 2000), cpu=(10, 25, 80))
    for shape, count in itertools.product(_GRIDS, counts):
        yield Case(
            "total_variation",
            f"{'x'.join(map(str, shape))} {count} grids",
            3 * 4 * count * 12 * math.prod(shape),  # read twice, and the gradient written
            partial(_variation_inputs, count, shape, setting.device),
            {name: partial(_variation, loss) for name, loss in losses.items()},
        )


def _slice(library: ModuleType, module: nn.Module, pixels: _Pixels) -> tuple[Tensor, ...]:
    corrected = library.slice(module, pixels.xy, pixels.rgb, pixels.grid_index)["rgb"]
    return backward(corrected, pixels.cotangent, *module.parameters(), pixels.rgb)


def _slice_directly(module: nn.Module, pixels: _Pixels) -> tuple[Tensor, ...]:
    """The peer's kernels alone: 5-D input needs no index, so it does not synchronise or gather."""
    corrected = module(None if pixels.xy is None else pixels.xy[None], pixels.rgb[None])
    return backward(corrected, pixels.cotangent[None], *module.parameters(), pixels.rgb)


def _slice_reference(grid: Tensor, pixels: _Pixels) -> tuple[Tensor, ...]:
    rgb, xy, index, cotangent = pixels
    if xy is None:
        xy = reference.lattice(rgb, reference.Window(rgb.shape[2], rgb.shape[1]))
    return backward(reference.slice_grids(grid, rgb, index, xy), cotangent, grid, rgb)


def _variation(loss: Callable[[Tensor], Tensor], grids: Tensor, one: Tensor) -> tuple[Tensor, ...]:
    return backward(loss(grids), one, grids)


def _variation_inputs(count: int, shape: _Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    return _grids(count, shape, device), torch.ones((), device=device)


def _grids(count: int, shape: _Shape, device: torch.device) -> Tensor:
    return torch.randn(count, 12, *reversed(shape), device=device, requires_grad=True)


def _module(library: ModuleType, grid: Tensor) -> nn.Module:
    module = library.BilateralGrid(1, *reversed(grid.shape[2:]))
    module.grids = nn.Parameter(grid.detach())
    return module


def _pixels(
    photo: Tensor | None, width: int, height: int, random_xy: bool, device: torch.device
) -> tuple[_Pixels]:
    if photo is None:
        rgb = torch.rand(1, height, width, 3, device=device)
    else:
        rgb = F.interpolate(photo, (height, width), mode="bilinear").movedim(1, -1).contiguous()
    xy = torch.rand(1, height, width, 2, device=device) if random_xy else None
    index = torch.zeros(1, dtype=torch.long, device=device)
    return (_Pixels(rgb.requires_grad_(), xy, index, torch.randn_like(rgb)),)


def _photo(setting: Setting) -> Tensor:
    """`[1, 3, H, W]` in [0, 1]."""
    path = setting.photo
    if path is None:
        path = min((demo_scene(DemoOptions(views=2), setting.on_gpu) / "images").iterdir())
    try:
        with Image.open(path) as image:
            rgb = torch.from_numpy(np.array(image.convert("RGB")))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise SplatlabError(f"Cannot read the photo {path}: {error}.") from error
    return rgb.to(setting.device).movedim(-1, 0)[None] / 255


@cache
def _peer(setting: Setting) -> ModuleType | None:
    if not setting.on_gpu:
        return None
    try:
        return importlib.import_module("fused_bilagrid")
    except ImportError as error:
        log.warning("Timing without %s: %s.", PEER, error)
        return None
