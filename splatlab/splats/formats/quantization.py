"""SOG's codebooks and its palette of higher SH, fitted to what the cameras see of each splat.

A splat is seen from only part of the sphere. So its distance to a palette entry is the variance of
their colour difference over those directions, and the mean difference moves into its base colour.
That distance is a quadratic form, which keeps both steps of k-means exact and batched.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from splatlab.geometry import sh
from splatlab.geometry.camera import Camera
from splatlab.geometry.rotations import sphere_points
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.renderer import SplatRenderer

log = logging.getLogger(__name__)

_LEVELS, _BINS = 256, 2**14
_CODEBOOK_REACH = 16  # from the median; no log size or SH coefficient beyond it looks different
_MAX_ENTRIES, _MIN_ENTRIES, _SPLATS_AN_ENTRY = 2**16, 2**10, 16
_ITERATIONS, _ROWS_AT_ONCE = 8, 2**15
_MAX_VIEWS, _MIN_CPU_VIEWS = 256, 8
# A CPU gets a smaller palette, fitted to a sample, and fewer views, to finish in about a minute.
_CPU_SPLAT_ENTRY_PAIRS, _CPU_SAMPLES_AN_ENTRY, _CPU_SPLAT_VIEW_PAIRS = 2**31, 32, 2**21
# On the unit sphere, these monomials span all products of two SH of degree 3 or less.
_EXPONENTS = [(a, b, n - a - b) for n in (5, 6) for a in range(n + 1) for b in range(n + 1 - a)]


@dataclass(frozen=True)
class Visibility:
    weights: Tensor  # [N], above 0: how much of the images each splat makes up
    moments: Tensor  # [N, 49]: the mean of `_monomials` over the directions that it is seen along

    @classmethod
    def of(cls, gaussians: Gaussians, cameras: Sequence[Camera], antialiased: bool) -> Self:
        """Without cameras, every direction counts alike, and a splat by its apparent size."""
        means, count = gaussians.means, min(len(cameras), _MAX_VIEWS)
        uniform = _monomials(sphere_points(4096)).mean(0).to(means)
        if not means.is_cuda and count > (affordable := _CPU_SPLAT_VIEW_PAIRS // len(means)):
            count = affordable if affordable >= _MIN_CPU_VIEWS else 0
            log.info("On the CPU, SOG is fitted to %d of the %d views.", count, len(cameras))
        if not count:
            sizes = gaussians.log_scales.exp() / means.norm(dim=1, keepdim=True).clamp_min(1)
            areas = sizes.clamp_max(0.1).square().sum(1) * gaussians.logit_opacities.sigmoid()
            return cls(_with_floor(areas), uniform.expand(len(means), -1))

        base_colors = gaussians._replace(sh_rest=gaussians.sh_rest[:, :0])
        renderer = SplatRenderer.on(means.device, base_colors, antialiased)
        weights, moments = means.new_zeros(len(means)), means.new_zeros(len(means), len(uniform))
        for index in np.linspace(0, len(cameras) - 1, count).round().astype(int):
            camera = renderer.within(cameras[index], gpu_side=1600, cpu_side=200)
            shares = means.new_full((camera.height, camera.width, 3), 1 / camera.frame.area)
            seen = renderer.blend_sums(camera, shares)[:, 0].nan_to_num(0, 0, 0)
            weights += seen
            for rows in seen.nonzero()[:, 0].split(8 * _ROWS_AT_ONCE):
                directions = F.normalize(means[rows] - means.new_tensor(camera.center))
                moments.index_add_(0, rows, _monomials(directions) * seen[rows, None])
        # Some weight on every direction, for views that no photo was taken from.
        prior = (0.02 + 1 / count) * weights + 1e-12
        moments.addr_(prior, uniform).div_((weights + prior)[:, None])
        return cls(_with_floor(weights), moments)

    def sh_statistics(self, rows: Tensor, bases: int) -> tuple[Tensor, Tensor]:
        """The mean `[n, K]` and covariance `[n, K, K]` of the higher SH basis, as seen."""
        table = _product_table(self.moments.device)[:, : bases + 1, : bases + 1]
        products = (self.moments[rows] @ table.flatten(1)).unflatten(1, table.shape[1:])
        mean = products[:, 0, 1:] / sh.DC
        return mean, products[:, 1:, 1:] - mean[:, :, None] * mean[:, None]


class Palette(NamedTuple):
    codebook: Tensor  # [256]
    levels: Tensor  # [entries, K, 3], into the codebook
    labels: Tensor  # [N], each splat's entry
    dc_shifts: Tensor  # [N, 3], which make up for the mean of what the entry gets wrong


def fit_codebook(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """256 rising levels, and each value's nearest. `weights` broadcast to the values' shape."""
    middle = float(values.median())
    clipped = values.clamp(middle - _CODEBOOK_REACH, middle + _CODEBOOK_REACH).contiguous()
    low, span = clipped.min(), (clipped.max() - clipped.min()).clamp_min(1e-6)
    bins = ((clipped - low) / span * (_BINS - 1)).round().long().flatten()
    masses = values.new_zeros(_BINS).index_add_(0, bins, weights.expand_as(values).flatten())
    # The squared error is least where the levels' density is the cube root of the values'.
    shares = masses.pow(1 / 3).cumsum(0)
    wanted = (torch.arange(_LEVELS, device=values.device) + 0.5) / _LEVELS * shares[-1]
    codebook = low + span * torch.searchsorted(shares, wanted) / (_BINS - 1)
    return codebook, torch.bucketize(clipped, (codebook[1:] + codebook[:-1]) / 2)


def fit_palette(sh_rest: Tensor, seen: Visibility) -> Palette:
    """k-means on `sh_rest [N, K, 3]`."""
    count, bases, device = len(sh_rest), sh_rest.shape[1], sh_rest.device
    largest = (
        _MAX_ENTRIES if sh_rest.is_cuda else min(_MAX_ENTRIES, _CPU_SPLAT_ENTRY_PAIRS // count)
    )
    size = min(count, max(_MIN_ENTRIES, min(count // _SPLATS_AN_ENTRY, largest)))
    values = sh_rest.clamp(-_CODEBOOK_REACH, _CODEBOOK_REACH)

    # Entries start at splats, drawn by the error that each would have with no higher SH at all.
    generator = torch.Generator().manual_seed(0)
    waits = torch.empty(count).exponential_(generator=generator).to(device)
    entries = values[(seen.weights * values.square().sum((1, 2)) / waits).topk(size).indices]
    if size < count:
        entries[-1] = 0
    sample = torch.arange(count, device=device)
    if not sh_rest.is_cuda:
        sample = sample[:: math.ceil(count / (_CPU_SAMPLES_AN_ENTRY * size))]

    identity = torch.eye(bases, device=device)
    for _ in range(_ITERATIONS):
        # The faint pull towards its old value keeps an entry that no splat chose.
        forms, targets = 1e-6 * identity.repeat(size, 1, 1), 1e-6 * entries
        for rows, labels, _, covariances in _assign(values, sample, entries, seen):
            weighted = covariances * seen.weights[rows, None, None]
            forms.index_add_(0, labels, weighted)
            targets.index_add_(0, labels, weighted @ values[rows])
        entries = torch.linalg.solve(forms, targets).contiguous()

    codebook, levels = fit_codebook(entries, forms[:, :1, :1])
    entries, every_row = codebook[levels], torch.arange(count, device=device)
    all_labels, shifts = torch.empty_like(every_row), sh_rest.new_empty(count, 3)
    for rows, labels, means, _ in _assign(values, every_row, entries, seen):
        all_labels[rows] = labels
        shifts[rows] = (means[..., None] * (values[rows] - entries[labels])).sum(1) / sh.DC
    return Palette(codebook, levels, all_labels, shifts)


def _assign(
    values: Tensor, chosen: Tensor, entries: Tensor, seen: Visibility
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """For blocks of the `chosen` rows: the rows, their nearest entries and their `sh_statistics`.

    Up to a constant, the distance from x to c is ⟨M, c cᵀ⟩ − 2 ⟨M x, c⟩: one dot product.
    """
    bases, on_gpu = values.shape[1], values.is_cuda
    i, j = torch.triu_indices(bases, bases, device=values.device)
    gain = 8 / entries.abs().max().clamp_min(1e-6)  # into float16's range

    def features(quadratic: Tensor, linear: Tensor) -> Tensor:
        joined = torch.cat([quadratic, linear.flatten(1)], 1)
        return F.pad(joined, (0, -joined.shape[1] % 8)).to(torch.half if on_gpu else torch.float)

    scaled = gain * entries
    of_entries = features((scaled @ scaled.mT)[:, i, j] * (1 + (i != j)), scaled).T
    rows_a_product = (2**27 if on_gpu else 2**20) // len(entries)
    for rows in chosen.split(_ROWS_AT_ONCE):
        means, covariances = seen.sh_statistics(rows, bases)
        forms = covariances / covariances.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
        of_rows = features(forms[:, i, j], -2 * gain * forms @ values[rows])
        labels = [(part @ of_entries).min(1).indices for part in of_rows.split(rows_a_product)]
        yield rows, torch.cat(labels), means, covariances


def _with_floor(weights: Tensor) -> Tensor:
    """Scaled to a mean of about 1. A splat that no photo shows may still show in other views."""
    return weights / weights.mean().clamp_min(1e-30) + 0.05


def _monomials(directions: Tensor) -> Tensor:
    """`[n, 49]` of unit `directions [n, 3]`."""
    powers = directions[..., None] ** torch.arange(7, device=directions.device)
    a, b, c = torch.tensor(_EXPONENTS, device=directions.device).T
    return powers[:, 0, a] * powers[:, 1, b] * powers[:, 2, c]


@cache
def _product_table(device: torch.device) -> Tensor:
    """`[49, 16, 16]`: each product of two SH basis functions as a sum of `_monomials`."""
    directions = sphere_points(256)
    basis = sh.basis(sh.MAX_DEGREE, directions)
    products = basis[:, :, None] * basis[:, None]
    table = torch.linalg.pinv(_monomials(directions)) @ products.flatten(1)
    return table.unflatten(1, products.shape[1:]).to(device, torch.float32)
