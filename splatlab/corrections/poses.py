"""Pose refinement: each training photo learns a small move of its camera."""

import math
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from splatlab.corrections.base import Recordable, StepEnd
from splatlab.data.scene import Photo, Scene
from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Camera, Poses
from splatlab.geometry.sampling import thinned
from splatlab.ops import pose_deltas
from splatlab.settings import yields_to

_MOST_POINTS = 5000
_DAMPING = 3e-3  # limits the moves that the points barely show


@dataclass
class PoseConfig:
    lr: float = 1e-5  # in world units and radians
    weight_decay: float = 1e-6
    final_lr_fraction: float = 0.01
    # If set, it replaces `lr` and `weight_decay` for splats: how far one visit may shift the photo,
    # as a share of its width. Each way of moving the camera then shifts it equally.
    image_lr: float | None = field(default=None, metadata=yields_to("lr", "weight_decay"))

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay", "image_lr"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise SplatlabError(f"The pose {name} must be finite and at least 0, not {value}")
        if not 0 < self.final_lr_fraction <= 1:
            raise SplatlabError(
                f"The pose final_lr_fraction must be in (0, 1], not {self.final_lr_fraction}"
            )


class PoseRefiner(Recordable):
    """Refines the rigid poses `cam_to_world [P, 4, 4]`, in their dtype and on their device.

    With `use_cuda`, `move` and `update` are one kernel launch each.
    """

    def __init__(
        self,
        cam_to_world: Tensor,
        config: PoseConfig,
        use_cuda: bool,
        directions: Tensor | None = None,  # [P, 6, 6], from `image_directions`
    ) -> None:
        if cam_to_world.shape[1:] != (4, 4):
            raise SplatlabError(f"Poses must be [P, 4, 4], not {list(cam_to_world.shape)}")
        self._config, self._directions = config, directions
        self._bases = cam_to_world.detach().clone(memory_format=torch.contiguous_format)
        self._state = pose_deltas.PoseState.zeros(self._bases)
        self._poses = pose_deltas.poses_cuda if use_cuda else pose_deltas.poses_torch
        self._update = pose_deltas.update_cuda if use_cuda else pose_deltas.update_torch
        self.eager_setting = None if use_cuda else "kernels.pose_update=torch"
        self._photo_ids: Sequence[int] = ()
        # Views that were cut from one photo share its pose: which, and their turns [V, 4, 4] in it.
        self._shots: Sequence[int] = range(len(cam_to_world))
        self._turns: Tensor | None = None

    @classmethod
    def of_scene(cls, scene: Scene, config: PoseConfig, like: Tensor, use_cuda: bool) -> Self:
        """For the training photos, with the device and dtype of `like`."""
        photos = [scene.photos[index] for index in scene.train_ids]
        shots = [[scene.photos[index] for index in ids] for ids in scene.train_ids_by_shot]
        directions = None
        if config.image_lr is not None:
            of_shots = [_shot_directions(views, scene.points) for views in shots]
            directions = like.new_tensor(np.stack(of_shots))
        bases = like.new_tensor(np.stack([views[0].shot_to_world for views in shots]))
        refiner = cls(bases, config, use_cuda, directions)
        if any(photo.cut for photo in photos):
            refiner._shots = scene.train_shots
            refiner._turns = like.new_tensor(np.stack([photo.view_to_shot for photo in photos]))
        return refiner

    @property
    def deltas(self) -> Tensor:
        """`[P, 6]`: a translation and a rotation vector, both in the camera's own frame."""
        return self._state.deltas

    def cam_to_world(self) -> Tensor:
        """Every training photo's refined pose, `[P, 4, 4]`."""
        refined = pose_deltas.refined_cam_to_world(self._bases, self.deltas)
        return refined if self._turns is None else refined[list(self._shots)] @ self._turns

    def poses(self, photo_ids: Sequence[int]) -> Poses:
        """The refined poses of these photos. One may appear more than once."""
        if self.staged is None:
            shots = self._poses(self._bases, self.deltas, self._shots_of(photo_ids))
        else:
            shots = pose_deltas.poses_cuda(self._bases, self.deltas, self.staged[1:].chunk(2)[0])
        return self._turned(photo_ids, shots, back=True)

    def gradient(self, photo_ids: Sequence[int], grads: Poses) -> Tensor:
        """The gradient `[P, 6]` of the deltas, given that of `poses(photo_ids)`."""
        shots, grads = self._shots_of(photo_ids), self._turned(photo_ids, grads)
        return pose_deltas.delta_gradient(self._bases, self.deltas, shots, grads)

    def begin(self, photo_ids: Sequence[int]) -> None:
        self._photo_ids = photo_ids

    def move(self, poses: Poses) -> Poses:
        return self.poses(self._photo_ids)

    def update(self, end: StepEnd) -> None:
        """One Adam step on all deltas. A view whose gradient is not finite is left out."""
        if end.skip.numel() != 1:
            raise SplatlabError(f"skip must have one element, not {end.skip.numel()}")
        assert end.pose_grads is not None
        lr, decay = self._rates(end, len(self._photo_ids))
        state, grads = (self._bases, self._state), self._turned(self._photo_ids, end.pose_grads)
        if self.staged is None:
            shots = self._shots_of(self._photo_ids)
            self._update(*state, shots, grads, end.skip, lr, decay, self._directions)
        else:
            rate, ids = self.staged[0], self.staged[1:].chunk(2)[0]
            pose_deltas.update_cuda(*state, ids, grads, end.skip, rate, decay, self._directions)

    def step_parameters(self, photo_ids: Sequence[int], end: StepEnd) -> tuple[bytes, Hashable]:
        """The learning rate, each view's row of the deltas, and each view's own id."""
        lr, _ = self._rates(end, len(photo_ids))
        ids = (*self._shots_of(photo_ids), *photo_ids)
        return struct.pack(f"f{len(ids)}i", lr, *ids), None

    def order_dependent(self) -> list[Tensor]:
        return [self._state.deltas, self._state.moment1, self._state.moment2]

    def state_dict(self) -> dict[str, Tensor]:
        return self._state._asdict()

    def __str__(self) -> str:
        return "the refined poses"

    def _rates(self, end: StepEnd, views: int) -> tuple[float, float]:
        """The learning rate and the weight decay."""
        config = self._config
        lr, weight_decay = config.lr * end.lr_scale, config.weight_decay
        if config.image_lr is not None:
            # The steps between a photo's visits dilute Adam's second moment, and so add to a visit.
            interval = len(self._shots) / views
            lr, weight_decay = config.image_lr / math.sqrt(min(interval, 1000)), 0.0
        return lr * config.final_lr_fraction**end.progress, weight_decay

    def _shots_of(self, photo_ids: Sequence[int]) -> Sequence[int]:
        return photo_ids if self._turns is None else [self._shots[i] for i in photo_ids]

    def _turned(self, photo_ids: Sequence[int], poses: Poses, back: bool = False) -> Poses:
        """From the frames of views to those of their photos, or `back`."""
        if self._turns is None:
            return poses
        if self.staged is None:
            turns = torch.stack([self._turns[i] for i in photo_ids])
        else:
            turns = self._turns.index_select(0, self.staged[1:].chunk(2)[1])
        # Not `@`: cuBLAS would keep a workspace in the memory of a CUDA graph.
        products = (turns.mT if back else turns)[..., None] * poses.world_to_cam[:, None]
        return poses._replace(world_to_cam=products.sum(2))


def _shot_directions(views: Sequence[Photo], points: np.ndarray) -> np.ndarray:
    """`image_directions` of a whole photo: the squared shifts are averaged over its views."""
    if len(views) == 1 and not views[0].cut:
        return image_directions(views[0].camera, points)
    squared_shifts = []
    for view in views:
        turn = np.kron(np.eye(2), view.view_to_shot[:3, :3])
        directions = turn @ image_directions(view.camera, points)
        squared_shifts.append(np.linalg.inv(directions @ directions.T))
    values, vectors = np.linalg.eigh(np.mean(squared_shifts, 0))
    return vectors / np.sqrt(values) @ vectors.T


def image_directions(camera: Camera, points: np.ndarray) -> np.ndarray:
    """Columns `[6, 6]`: deltas that each shift the image of `points [N, 3]` by its width (RMS).

    A step sideways and a turn look almost the same, and Adam, which scales each coordinate alone,
    crawls along their difference. The shifts that these columns cause are uncorrelated.
    """
    local = (thinned(points, _MOST_POINTS) - camera.center) @ camera.cam_to_world[:3, :3]
    local = local[local[:, 2] > 0]
    slopes = local[:, :2] / local[:, 2:]
    pixels = slopes * (camera.fx, camera.fy) + (camera.cx, camera.cy)
    seen = ((pixels >= 0) & (pixels <= (camera.width, camera.height))).all(1)
    (x, y), depths = slopes[seen].T, local[seen, 2]
    typical = np.median(depths) if len(depths) else 1.0
    near, zero = 1 / depths.clip(min=typical / 3), np.zeros_like(x)
    jacobian = np.concatenate(
        [
            np.column_stack([-near, zero, x * near, x * y, -1 - x * x, y]),
            np.column_stack([zero, -near, y * near, 1 + y * y, -x * y, -x]),
        ]
    )
    damping = np.diag(np.repeat([typical**-2, 1], 3)) * (_DAMPING + 1 / (1 + len(x)))
    values, vectors = np.linalg.eigh(jacobian.T @ jacobian / max(len(x), 1) + damping)
    return vectors / np.sqrt(values) @ vectors.T * (camera.width / camera.fx)
