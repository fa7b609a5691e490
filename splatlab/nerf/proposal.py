"""Coarse-to-fine sampling, with the proposal fields and losses of Mip-NeRF 360.

Intervals are placed in s = t / (1 + t), which is nearly the distance t close by, and nearly
disparity far away.
"""

import nerfacc
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splatlab.nerf import nerfacc_ops
from splatlab.nerf.bounds import cross_cube
from splatlab.nerf.config import FieldConfig, NerfConfig
from splatlab.nerf.field import DensityField, Numerics, RadianceField
from splatlab.nerf.marcher import Marched, Marcher
from splatlab.ops.stages import stage

_WIDTH = 16  # of a proposal's hidden layer


class ProposalMarcher(Marcher):
    """Every ray has as many samples, so the host never waits."""

    loss_names = ("proposal", "distortion")

    def __init__(self, config: NerfConfig, bounded: bool, on_gpu: bool, numerics: Numerics) -> None:
        super().__init__()
        self._config = options = config.proposal
        self._near, self._far, self._bounded = config.near, config.far, bounded
        self._resample = nerfacc_ops.resample_cuda if on_gpu else nerfacc_ops.resample_torch
        grids = (
            FieldConfig(options.levels, min(16, finest), finest, options.log2_entries, _WIDTH)
            for finest in options.finest
        )
        self.proposals = nn.ModuleList(DensityField(grid, bounded, numerics) for grid in grids)
        self.first_samples_per_ray = options.final_samples

    def forward(
        self,
        field: RadianceField,
        origins: Tensor,
        directions: Tensor,
        step: int | None,
        with_depth: bool,
    ) -> Marched:
        options, rays, jitter = self._config, origins.shape[0], step is not None
        learns = step is not None and (step < options.warmup_steps or step % options.every == 0)
        edges, rounds = self._propose(origins.detach(), directions.detach(), jitter, learns)

        with stage("render/field"):
            starts, ends, middles = _distances(edges)
            views = field.encode_directions(directions)[:, None].expand(-1, middles.shape[1], -1)
            colors, densities = field(_positions(origins, directions, middles), views.flatten(0, 1))
        with stage("render/nerfacc composite"):
            densities = densities.view_as(middles)
            weights, transmittances, _ = nerfacc.render_weight_from_density(starts, ends, densities)
            rgb = nerfacc.accumulate_along_rays(weights, colors.view(rays, -1, 3))
            depth = (weights * middles).sum(1) if with_depth else None

        losses = {}
        if step is not None and options.distortion_weight:
            losses["distortion"] = options.distortion_weight * distortion(edges, weights)
        if learns:
            wanted = _cdf(transmittances.detach())
            shortfalls = [shortfall(edges, wanted, *proposed) for proposed in rounds]
            losses["proposal"] = torch.stack(shortfalls).sum()
        probes = rays * sum(options.samples)
        return Marched(rgb, weights.sum(1), depth, weights.numel(), probes, None, losses)

    def _propose(
        self, origins: Tensor, directions: Tensor, jitter: bool, learns: bool
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The final edges, and each round's edges and cdf."""
        if self._bounded:
            enter, leave = cross_cube(origins, directions, 1.0)
            reach = torch.stack([enter, leave.maximum(enter)], 1).clamp(self._near, self._far)
        else:
            reach = F.pad(origins.new_full((len(origins), 1), self._near), (0, 1), value=self._far)
        edges, cdf = reach / (1 + reach), _cdf(torch.ones_like(reach[:, :1]))
        rounds = []
        for proposal, count in zip(self.proposals, self._config.samples, strict=True):
            assert isinstance(proposal, DensityField)
            with stage("render/nerfacc resample"):
                edges = self._resample(edges, cdf.detach(), count, jitter)
            with stage("render/probe"), torch.set_grad_enabled(learns):
                starts, ends, middles = _distances(edges)
                densities = proposal.density(_positions(origins, directions, middles))
                log_passing = densities.view_as(middles) * (starts - ends)
                cdf = _cdf(nerfacc.exclusive_sum(log_passing).exp())
            rounds.append((edges, cdf))
        with stage("render/nerfacc resample"):
            return self._resample(edges, cdf.detach(), self._config.final_samples, jitter), rounds


def shortfall(edges: Tensor, cdf: Tensor, proposal_edges: Tensor, proposal_cdf: Tensor) -> Tensor:
    """The loss for an interval that weighs more than all the proposal's which overlap it."""
    above = torch.searchsorted(proposal_edges, edges, right=True).clamp_(
        1, proposal_cdf.shape[1] - 1
    )
    bounds = proposal_cdf.gather(1, above[:, 1:]) - proposal_cdf.gather(1, above[:, :-1] - 1)
    weights = cdf.diff()
    return ((weights - bounds).relu().square() / (weights.abs() + 1e-7)).mean()


def distortion(edges: Tensor, weights: Tensor) -> Tensor:
    """The mean distance between two points that are drawn by a ray's weights, in linear time."""
    middles = (edges[:, 1:] + edges[:, :-1]) / 2
    apart = 2 * (middles * weights.cumsum(1) - (weights * middles).cumsum(1))
    return (weights * torch.addcmul(apart, weights, edges.diff(), value=1 / 3)).sum(1).mean()


def _cdf(transmittances: Tensor) -> Tensor:
    """At the edges `[R, N + 1]`. The light that passes every interval counts for the last."""
    return 1 - F.pad(transmittances, (0, 1))


def _distances(edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The intervals' starts, ends and middles `[R, N]`."""
    distances = edges / (1 - edges)
    starts, ends = distances[:, :-1], distances[:, 1:]
    return starts, ends, starts.lerp(ends, 0.5)


def _positions(origins: Tensor, directions: Tensor, distances: Tensor) -> Tensor:
    return torch.addcmul(origins[:, None], directions[:, None], distances[..., None]).flatten(0, 1)
