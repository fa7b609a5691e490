"""Corrections of colour and pose for rays, which come from all photos at once."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from splatlab.corrections.bilateral_grid import GridConfig
from splatlab.corrections.poses import PoseConfig
from splatlab.data.rays.batch import RayBatch
from splatlab.data.rays.photos import TrainingPhotos
from splatlab.errors import SplatlabError, require
from splatlab.models.nerf.scaled_adam import ParameterGroup
from splatlab.ops.bilagrid import library, reference
from splatlab.ops.pose_deltas import refined_cam_to_world


class RayGrids(nn.Module):
    """A bilateral grid for each training photo, sliced at each ray's own xy."""

    identity: Tensor
    shots: Tensor  # [views]
    cells: Tensor  # [views, 4]: each view's `Cell` of its photo

    def __init__(self, photos: TrainingPhotos, config: GridConfig, use_cuda: bool) -> None:
        super().__init__()
        self._config, self._use_cuda = config, use_cuda
        grids = reference.identity_grids(
            photos.shots[-1] + 1, config.levels, config.height, config.width
        )
        self.grids = nn.Parameter(grids)
        self.register_buffer("identity", reference.identity_grids(1, 1, 1, 1), persistent=False)
        cuts = [photo.cut for photo in photos.photos]
        self._has_cuts = any(cuts)
        cells = [cut.cell if cut else (0, 0, 1, 1) for cut in cuts]
        self.register_buffer("shots", torch.tensor(photos.shots), persistent=False)
        self.register_buffer("cells", torch.tensor(cells), persistent=False)

    def forward(self, rgb: Tensor, rays: RayBatch) -> Tensor:
        ids, xy = rays.image_ids, rays.xy
        if self._has_cuts:
            cells = self.cells[ids]
            ids, xy = self.shots[ids].to(ids), (xy + cells[:, :2]) / cells[:, 2:]
        as_image = (rgb[None, None], ids[None, None], xy[None, None])
        if self._use_cuda:
            return library.slice_grids(self.grids, *as_image, None, len(rays), 1).view(-1, 3)
        return reference.slice_grids(self.grids, *as_image).view(-1, 3)

    def variation(self) -> Tensor:
        total_variation = library.total_variation if self._use_cuda else reference.total_variation
        return self._config.tv_weight * total_variation(self.grids)

    def lr(self, step: int, progress: float) -> float:
        config = self._config
        warmth = min((step + 1) / max(config.warmup_steps, 1), 1)
        return config.lr * warmth * config.final_lr_fraction**progress

    @torch.no_grad()
    def recenter(self, photos_of_scene: Sequence[range]) -> None:
        """Hold each scene's mean grid at identity, or its field would take on what they share."""
        for photos in photos_of_scene:
            grids = self.grids[photos.start : photos.stop]
            grids -= grids.mean(0, keepdim=True) - self.identity


class RayPoses(nn.Module):
    """Learnt deltas of the training cameras, as for splats. Rays follow their camera."""

    given: Tensor  # [shots, 4, 4]
    shots: Tensor  # [views]
    view_to_shot: Tensor  # [views, 4, 4]

    def __init__(self, photos: TrainingPhotos, config: PoseConfig) -> None:
        super().__init__()
        self._config = config
        one_view_each = dict(zip(photos.shots, photos.photos, strict=True)).values()
        buffers = {
            "given": np.stack([photo.shot_to_world for photo in one_view_each], dtype="f4"),
            "shots": np.array(photos.shots),
            "view_to_shot": np.stack([photo.view_to_shot for photo in photos.photos], dtype="f4"),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)
        self.deltas = nn.Parameter(torch.zeros(len(self.given), 6))

    def cam_to_world(self) -> Tensor:
        """Of each training view."""
        return refined_cam_to_world(self.given, self.deltas)[self.shots] @ self.view_to_shot

    def forward(self, rays: RayBatch) -> tuple[Tensor, Tensor]:
        """Origins and directions `[R, 3]`."""
        refined = refined_cam_to_world(self.given, self.deltas)[:, :3]
        turns = refined[..., :3] @ self.given[:, :3, :3].mT
        moves = torch.cat([turns, refined[..., 3:]], 2).index_select(0, self.shots[rays.image_ids])
        return moves[..., 3], (moves[..., :3] * rays.directions[:, None]).sum(2)

    def lr(self, step: int, progress: float) -> float:
        return self._config.lr * self._config.final_lr_fraction**progress


class RayModules(nn.Module):
    """The user's `model.corrections`, each `(rgb, photo, xy) -> rgb`, as splats take them too."""

    def __init__(self, parts: Mapping[str, object], photos: int) -> None:
        super().__init__()
        self.names, self.parts = list(parts), nn.ModuleList()
        for name, part in parts.items():
            if not isinstance(part, nn.Module):
                raise SplatlabError(
                    f"With model=nerf, model.corrections.{name} must be an nn.Module: a "
                    "Correction works on tiles, and a NeRF trains on rays."
                )
            if callable(setup := getattr(part, "setup", None)):
                setup(photos)
            self.parts.append(part)

    def forward(self, rgb: Tensor, rays: RayBatch) -> Tensor:
        for name, part in zip(self.names, self.parts, strict=True):
            rgb = part(rgb, rays.image_ids, rays.xy)
            require(
                isinstance(rgb, Tensor) and rgb.shape == rays.colors.shape,
                f"model.corrections.{name} must return colours of its input's shape.",
            )
        return rgb

    def groups(self) -> Iterator[ParameterGroup]:
        for name, part in zip(self.names, self.parts, strict=True):
            rate = partial(_constant, getattr(part, "lr", 1e-3))
            yield ParameterGroup(f"corrections.{name}", part.parameters(), rate)


def _constant(rate: float, step: int, progress: float) -> float:
    return rate
