"""Density and colour as functions of position: a hash grid, then small MLPs."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splatlab.geometry import sh
from splatlab.nerf.bounds import contract
from splatlab.nerf.config import FieldConfig
from splatlab.ops import hash_grid
from splatlab.ops.field_mlps import GEOMETRY, HARMONICS, LARGEST_LOG_DENSITY, shade_cuda
from splatlab.ops.march import Density

_NARROWEST = 8  # tensor cores want every width to be a multiple of this
_POINTS_AT_ONCE = {"cuda": 2**22, "cpu": 2**15}  # where no gradient is kept


class Numerics(NamedTuple):
    dtype: torch.dtype  # of features and activations; parameters and results are float32
    use_kernels: bool  # for the hash encoding
    fused_mlps: bool = False  # of the radiance field; needs float16
    fused_march: bool = False  # through an occupancy grid; needs float16
    fused_composite: bool = False  # of that march's samples


class Mlp(nn.Module):
    """ReLU layers without biases, which compute in the dtype of their input."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        shapes = ((outputs, inputs) for inputs, outputs in pairwise(widths))
        self.weights = nn.ParameterList(nn.init.xavier_uniform_(torch.empty(s)) for s in shapes)

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.weights.parameters()
        for weight in hidden:
            x = F.linear(x, weight.to(x.dtype)).relu_()
        return F.linear(x, last.to(x.dtype))


class DensityField(nn.Module):
    """Positions are in the box's coordinates, and densities per half side of the box."""

    levels: Tensor

    def __init__(
        self, config: FieldConfig, bounded: bool, numerics: Numerics, outputs: int = _NARROWEST
    ) -> None:
        super().__init__()
        plan = (config.levels, config.coarsest, config.finest, config.log2_entries)
        levels, entries = hash_grid.plan_levels(*plan)
        self.register_buffer("levels", levels)
        self.table = nn.Parameter(torch.empty(entries, hash_grid.FEATURES).uniform_(-1e-4, 1e-4))
        self.geometry = Mlp([hash_grid.FEATURES * config.levels, config.width, outputs])
        self._bounded, self._dtype = bounded, numerics.dtype
        self._encode = hash_grid.encode_cuda if numerics.use_kernels else hash_grid.encode_torch

    def density(self, positions: Tensor) -> Tensor:
        """`[N]` at `[N, 3]`."""
        limit = _POINTS_AT_ONCE[positions.device.type]
        if positions.shape[0] > limit and not torch.is_grad_enabled():
            return torch.cat([self.density(part) for part in positions.split(limit)])
        return _density(self._features(positions), positions.shape[0])

    def _features(self, positions: Tensor) -> Tensor:
        """With the extra rows of `_padded`."""
        return self.geometry(self._encoded(_padded(positions)))

    def _encoded(self, positions: Tensor) -> Tensor:
        inside = positions if self._bounded else contract(positions)
        return self._encode(inside, self.table, self.levels, self._dtype)


class RadianceField(DensityField):
    harmonics: Tensor

    def __init__(self, config: FieldConfig, bounded: bool, numerics: Numerics) -> None:
        super().__init__(config, bounded, numerics, GEOMETRY)
        self.color = Mlp([HARMONICS + GEOMETRY, config.width, config.width, _NARROWEST])
        self.register_buffer("harmonics", _harmonics_of_monomials())
        self._width, self._is_fused = config.width, numerics.fused_mlps

    def density_for_kernels(self) -> Density:
        weights = _flat(self.geometry)
        return Density(self.table, self.levels, weights, self._width, not self._bounded)

    def encode_directions(self, directions: Tensor) -> Tensor:
        """The spherical harmonics `[R, 16]` of unit vectors, in 4 ops and not 50."""
        return (_monomials(directions) @ self.harmonics).to(self._dtype)

    def forward(self, positions: Tensor, views: Tensor) -> tuple[Tensor, Tensor]:
        """Colours `[N, 3]` and densities `[N]`, given each sample's encoded direction."""
        count, limit = positions.shape[0], _POINTS_AT_ONCE[positions.device.type]
        if count > limit and not torch.is_grad_enabled():
            parts = map(self.forward, positions.split(limit), views.split(limit))
            colors, densities = zip(*parts, strict=True)
            return torch.cat(colors), torch.cat(densities)
        if self._is_fused:
            weights = _flat(self.geometry, self.color)
            return shade_cuda(self._encoded(positions), views, weights, self._width)
        features = self._features(positions)
        logits = self.color(torch.cat([_padded(views), features], 1))
        return _corner(logits, count, 3).float().sigmoid(), _density(features, count)


def _flat(*mlps: Mlp) -> Tensor:
    return torch.cat([weight.flatten() for mlp in mlps for weight in mlp.parameters()])


def _density(features: Tensor, count: int) -> Tensor:
    logs = _corner(features, count, 1).squeeze(1).float() - 1
    return F.hardtanh(logs, -math.inf, LARGEST_LOG_DENSITY).exp()  # a clamp, with one op backward


def _corner(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """`matrix[:rows, :columns]`, whose backward pass would fill a matrix for each of the slices."""
    return matrix.as_strided((rows, columns), matrix.stride())


def _padded(rows: Tensor) -> Tensor:
    """Up to 3% more rows, so that sizes recur: cuBLAS searches anew for each new one."""
    count = rows.shape[0]
    extra = -count % max(_NARROWEST, 1 << max(count.bit_length() - 6, 0))
    return torch.cat([rows, rows.detach()[:1].expand(extra, -1)]) if extra else rows


def _monomials(directions: Tensor) -> Tensor:
    """`[R, 64]`: every product of three of 1, x, y and z."""
    terms = F.pad(directions, (1, 0), value=1.0)
    squares = terms[:, :, None] * terms[:, None]
    return (squares[..., None] * terms[:, None, None]).flatten(1)


def _harmonics_of_monomials() -> Tensor:
    """`[64, 16]`. The harmonics are cubics, so a fit on any few hundred directions is exact."""
    generator = torch.Generator().manual_seed(0)
    directions = F.normalize(torch.randn(256, 3, dtype=torch.float64, generator=generator))
    each_alone = torch.eye(HARMONICS, dtype=torch.float64)[None]
    harmonics = sh.evaluate(sh.MAX_DEGREE, directions, each_alone)
    return (torch.linalg.pinv(_monomials(directions), rtol=1e-9) @ harmonics).float()
