"""Marching in even steps, which skips the cells that a coarse grid knows to be empty."""

import nerfacc
import torch
from torch import Tensor

from splatlab.nerf import nerfacc_ops
from splatlab.nerf.config import NerfConfig
from splatlab.nerf.field import RadianceField
from splatlab.nerf.marcher import Marched, Marcher
from splatlab.nerf.nerfacc_ops import Samples, step_lengths
from splatlab.ops.stages import stage


class OccupancyMarcher(Marcher):
    """The host waits three times a step: twice within NerfAcc, and once to drop hidden samples."""

    least_alpha: Tensor

    def __init__(self, config: NerfConfig, bounded: bool, on_gpu: bool) -> None:
        super().__init__()
        self._config = options = config.occupancy
        self._near, self._bounded = config.near, bounded
        self._cone_angle = 0.0 if bounded else options.cone_angle
        self._traverse = nerfacc_ops.traverse_cuda if on_gpu else nerfacc_ops.traverse_torch
        self._sum_before = nerfacc_ops.sum_before_cuda if on_gpu else nerfacc_ops.sum_before_torch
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
            with stage("render/nerfacc traverse"):
                options = (self._config.step, self._cone_angle)
                probes = self._traverse(origins, directions, self.grid, near, *options)
            samples = self._visible(field, origins, directions, probes)

        ray_ids, distances, _ = samples
        with stage("render/field"):
            positions = _positions(origins, directions, samples)
            colors, densities = field(positions, views.index_select(0, ray_ids))
        with stage("render/nerfacc composite"):
            reaching, log_passing = self._light(samples, densities, rays)
            weights = reaching * (1 - log_passing.exp())

            def summed(values: Tensor | None) -> Tensor:
                return nerfacc.accumulate_along_rays(weights, values, ray_ids, rays)

            rgb, opacity = summed(colors), summed(None).squeeze(1)
            depth = summed(distances[:, None]).squeeze(1) if with_depth else None
        return Marched(rgb, opacity, depth, len(ray_ids), len(probes.ray_ids), ray_ids, {})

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

    def _visible(
        self, field: RadianceField, origins: Tensor, directions: Tensor, probes: Samples
    ) -> Samples:
        with stage("render/probe"):
            densities = field.density(_positions(origins, directions, probes))
        with stage("render/nerfacc visibility"):
            reaching, log_passing = self._light(probes, densities, origins.shape[0])
            hidden = reaching < self._config.least_transmittance
            if not self._bounded:
                hidden |= 1 - log_passing.exp() < self.least_alpha
            kept = hidden.logical_not_().nonzero().squeeze(1)  # a NaN stays, for the loss to show
            return Samples(probes.ray_ids[kept], probes.distances[kept])

    def _light(self, samples: Samples, densities: Tensor, rays: int) -> tuple[Tensor, Tensor]:
        """`[N]` each: the transmittance up to a sample, and the log of that through it."""
        lengths = step_lengths(samples.distances, self._config.step, self._cone_angle)
        log_passing = densities * -lengths
        return self._sum_before(samples, log_passing, rays).exp(), log_passing


def _positions(origins: Tensor, directions: Tensor, samples: Samples) -> Tensor:
    """`index_select`, since the backward pass of indexing is slow where ids repeat."""
    starts, headings = (rows.index_select(0, samples.ray_ids) for rows in (origins, directions))
    return torch.addcmul(starts, headings, samples.distances[:, None])
