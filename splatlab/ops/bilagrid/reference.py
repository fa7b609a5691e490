"""The bilateral-grid ops in plain torch, which define what the kernels compute.

Grids are `[N, 12, L, H, W]`: a row-major 3×4 affine colour map at each node. A pixel reads its
grid trilinearly at (x, y, grey), each in [0, 1], with corners aligned and the border clamped.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

ADAM_EPS = 1e-15


class Window(NamedTuple):
    """Where images lie in their photo: its size, and their top left pixel."""

    width: int
    height: int
    x0: int = 0
    y0: int = 0


class AdamState(NamedTuple):
    grids: Tensor  # [P, 12, L, H, W]
    exp_avg: Tensor  # like grids
    exp_avg_sq: Tensor  # like grids
    steps: Tensor  # [P, 12]: a grid's updates, kept by channel as channels are updated apart
    drift: Tensor  # [12, L, H, W]: how far the mean of all grids has moved


class AdamRates(NamedTuple):
    lr: float
    log_beta1: float  # logarithms keep 1 - beta^t accurate in float32
    log_beta2: float
    tv_weight: float  # of each grid's own total variation


def identity_grids(num: int, levels: int, height: int, width: int) -> Tensor:
    """`[num, 12, levels, height, width]` that change no colour."""
    return torch.eye(3, 4).view(1, 12, 1, 1, 1).repeat(num, 1, levels, height, width)


def lattice(rgb: Tensor, window: Window, offsets: Tensor | None = None) -> Tensor:
    """xy `[B, h, w, 2]` of images `[B, h, w, 3]`, where the whole photo spans [0, 1].

    `offsets` `[B, 2]` moves each image by a further (x, y) pixels.
    """
    count, height, width, _ = rgb.shape
    x = torch.arange(window.x0, window.x0 + width, device=rgb.device).expand(count, 1, width)
    y = torch.arange(window.y0, window.y0 + height, device=rgb.device).expand(count, 1, height)
    if offsets is not None:
        x, y = x + offsets[:, :1, None], y + offsets[:, 1:, None]
    x = x.to(rgb.dtype) / max(window.width - 1, 1)
    y = y.to(rgb.dtype) / max(window.height - 1, 1)
    return torch.stack(torch.broadcast_tensors(x, y.mT), dim=-1)


def patches_inside(rgb: Tensor, window: Window, offsets: Tensor) -> Tensor:
    """bool `[B]`: whether each image `[B, h, w, 3]` at `offsets` `[B, 2]` is within the photo."""
    x, y = offsets.unbind(-1)
    fits = (x <= window.width - rgb.shape[2]) & (y <= window.height - rgb.shape[1])
    return fits & (x >= 0) & (y >= 0)


def affine_maps(grids: Tensor, rgb: Tensor, index: Tensor, xy: Tensor) -> Tensor:
    """Maps `[B, h, w, 3, 4]` for rgb `[B, h, w, 3]` at xy `[B, h, w, 2]`.

    `index` names the grid of each image, `[B]`, or of each pixel, `[B, h, w]`.
    """
    if index.dim() == 1:
        if len(index) < len(grids):
            grids, index = grids[index], torch.arange(len(index), device=index.device)
        index = index[:, None, None]
    red, green, blue = rgb.unbind(-1)
    # In this form a neutral colour's grey is exact, so white lies on the last level.
    grey = green + 0.299 * (red - green) + 0.114 * (blue - green)

    # Each axis doubles the corners. They come first, so that arithmetic runs along pixels.
    nodes, weights = index[None], rgb.new_ones(())
    for coordinate, size in zip((grey, xy[..., 1], xy[..., 0]), grids.shape[2:], strict=True):
        cell, fraction = _locate(coordinate[None], size)
        nodes = nodes * size + cell
        nodes = torch.cat([nodes, nodes + 1])
        weights = torch.cat([weights * (1 - fraction), weights * fraction])
    channels = grids.transpose(0, 1).flatten(1)
    corners = channels.gather(1, nodes.flatten().expand(12, -1)).view(3, 4, *nodes.shape)
    return (corners * weights).sum(2).permute(2, 3, 4, 0, 1)


def slice_grids(grids: Tensor, rgb: Tensor, index: Tensor, xy: Tensor) -> Tensor:
    """Corrected colours `[B, h, w, 3]`. The arguments are those of `affine_maps`."""
    maps = affine_maps(grids, rgb, index, xy)
    return ((maps[..., :3] * rgb[..., None, :]).sum(-1) + maps[..., 3]).contiguous()


def total_variation(grids: Tensor) -> Tensor:
    """The mean squared difference of neighbours, added over the axes after `[N, C]`."""
    total = grids.new_zeros(())
    for axis in range(2, grids.dim()):
        steps = grids.diff(dim=axis)
        total = total + steps.square().sum() / max(steps.numel(), 1)
    return total


def total_variation_gradient(grids: Tensor) -> Tensor:
    gradient = torch.zeros_like(grids)
    for axis in range(2, grids.dim()):
        steps = grids.diff(dim=axis)
        steps *= 2 / max(steps.numel(), 1)
        gradient.narrow(axis, 1, steps.shape[axis]).add_(steps)
        gradient.narrow(axis, 0, steps.shape[axis]).sub_(steps)
    return gradient


def adam_step(
    state: AdamState, first: int, gradient: Tensor, rates: AdamRates, skip: Tensor, total: Tensor
) -> None:
    """Step the G grids from `first` on by `gradient` `[G, 12, L, H, W]` plus total variation.

    The drift is taken off each of them, which pulls the mean of all grids back to where it began.
    Nothing changes if `skip` `[1]` is nonzero. The weighted total variation is added to `total`.
    """
    rows = [tensor[first : first + len(gradient)] for tensor in state[:4]]
    grids, exp_avg, exp_avg_sq, steps = rows
    weight = rates.tv_weight * len(grids)
    total += weight * total_variation(grids)
    gradient = gradient + weight * total_variation_gradient(grids)

    steps = steps + 1
    exp_avg = exp_avg.lerp(gradient, -math.expm1(rates.log_beta1))
    exp_avg_sq = exp_avg_sq.lerp(gradient.square(), -math.expm1(rates.log_beta2))
    count = steps[..., None, None, None]
    mean = exp_avg / -torch.expm1(count * rates.log_beta1)
    spread = (exp_avg_sq / -torch.expm1(count * rates.log_beta2)).sqrt()
    move = -rates.lr * mean / (spread + ADAM_EPS) - state.drift
    drift = state.drift + move.sum(0) / len(state.grids)

    keep = skip.reshape(()) != 0
    stepped = (grids + move, exp_avg, exp_avg_sq, steps, drift)
    for old, new in zip((*rows, state.drift), stepped, strict=True):
        torch.where(keep, old, new, out=old)


def _locate(coordinate: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The cell along an axis of `size` nodes, and the fraction of the way through it."""
    position = coordinate.nan_to_num(0.0).clamp(0, 1) * (size - 1)
    floor = position.detach().floor()
    # On a cell boundary the derivative is undefined, and taken as zero.
    position = torch.where(position == floor, floor, position)
    cell = floor.clamp(max=size - 2)
    return cell.long(), position - cell
