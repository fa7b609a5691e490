"""Marching in even steps, which skips the cells that a coarse grid knows to be empty."""

import nerfacc
import torch
from torch import Tensor

from splatlab.nerf import nerfacc_ops
from splatlab.nerf.config import NerfConfig
from splatlab.nerf.field import Numerics, RadianceField
from splatlab.nerf.marcher import Marched, Marcher
from splatlab.ops.composite import composite_cuda
from splatlab.ops.march import march_cuda
from splatlab.ops.samples import Samples, Stepping
from splatlab.ops.spread import spread_cuda, spread_torch
from splatlab.ops.stages import stage


class OccupancyMarcher(Marcher):
    least_alpha: Tensor

    def __init__(self, config: NerfConfig, bounded: bool, on_gpu: bool, numerics: Numerics) -> None:
        super().__init__()
        self._config = options = config.occupancy
        self._near, self._bounded, self._numerics = config.near, bounded, numerics
        self._stepping = Stepping(options.step, 0.0 if bounded else options.cone_angle)
        self._traverse = nerfacc_ops.traverse_cuda if on_gpu else nerfacc_ops.traverse_torch
        self._spread = spread_cuda if numerics.fused_march else spread_torch
        self._composite, self._composite_stage = (
            (composite_cuda, "render/composite")
            if numerics.fused_composite
            else (nerfacc_ops.composite, "render/nerfacc composite")
        )
        cube, cascades = [-1.0] * 3 + [1.0] * 3, 1 if bounded else options.cascades
        self.grid = nerfacc.OccGridEstimator(cube, options.resolution, cascades)
        self.register_buffer("least_alpha", torch.zeros(()))
        self.first_samples_per_ray = round(1 / options.step)

    def forward(
        self,
        field: RadianceField,
        origins: Tensor,
        directions: Tensor,
        step: int | None,
        with_depth: bool,
    ) -> Marched:
        rays, views = origins.shape[0], field.encode_directions(directions)
        with torch.no_grad():
            if step is None:
                near = origins.new_full((rays,), self._near)
            else:
                self._update_grid(field, step)
                near = origins.new_empty(rays).uniform_(self._near, self._near + self._config.step)
            visible = self._visible_fused if self._numerics.fused_march else self._visible_stock
            samples, probes = visible(field, origins, directions, near)

        with stage("render/field"):
            colors, densities = field(*self._spread(samples, origins, directions, views))
        with stage(self._composite_stage):
            sums = self._composite(samples, colors, densities, rays, self._stepping, with_depth)
        return Marched(*sums, len(densities), probes, samples.ray_ids, {})

    def _update_grid(self, field: RadianceField, step: int) -> None:
        options = self._config
        if step % options.every:
            return
        with stage("render/nerfacc grid update"):
            self.grid.update_every_n_steps(
                step,
                lambda points: field.density(points)[:, None] * options.step,
                options.threshold,
                options.decay,
                options.warmup_steps,
                options.every,
            )
            # While the whole field is faint, the given bound would drop every sample.
            self.least_alpha = self.grid.occs.mean().clamp_max(options.least_alpha)

    def _visible_fused(
        self, field: RadianceField, origins: Tensor, directions: Tensor, near: Tensor
    ) -> tuple[Samples, int]:
        """The samples that light reaches, and the number of probes. The host waits once."""
        with stage("render/march"):
            grid, density = self.grid.binaries, field.density_for_kernels()
            bounds = self._config.least_transmittance, None if self._bounded else self.least_alpha
            return march_cuda(origins, directions, near, grid, self._stepping, density, *bounds)

    def _visible_stock(
        self, field: RadianceField, origins: Tensor, directions: Tensor, near: Tensor
    ) -> tuple[Samples, int]:
        """Those samples, for a probe at every occupied step. The host waits three times."""
        with stage("render/nerfacc traverse"):
            probes = self._traverse(origins, directions, self.grid, near, *self._stepping)
        with stage("render/probe"):
            densities = field.density(probes.positions(origins, directions))
        with stage("render/nerfacc visibility"):
            reaching, alphas = nerfacc_ops.light(probes, densities, len(near), self._stepping)
            hidden = reaching < self._config.least_transmittance
            if not self._bounded:
                hidden |= alphas < self.least_alpha
            kept = hidden.logical_not_().nonzero().squeeze(1)  # a NaN stays, for the loss to show
            return Samples(probes.ray_ids[kept], probes.distances[kept]), len(densities)
