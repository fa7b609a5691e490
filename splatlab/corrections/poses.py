"""Pose refinement: each training photo learns a small move of its camera."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatlab.errors import SplatlabError
from splatlab.geometry.camera import Poses
from splatlab.ops import pose_deltas


@dataclass
class PoseConfig:
    lr: float = 1e-5  # in world units and radians
    weight_decay: float = 1e-6
    final_lr_fraction: float = 0.01

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise SplatlabError(f"The pose {name} must be finite and at least 0, not {value}")
        if not 0 < self.final_lr_fraction <= 1:
            raise SplatlabError(
                f"The pose final_lr_fraction must be in (0, 1], not {self.final_lr_fraction}"
            )


class PoseRefiner:
    """Refines the rigid poses `cam_to_world [P, 4, 4]`, in their dtype and on their device.

    It stays outside autograd: the step takes `poses` and hands their gradient to `update`.
    With `use_cuda`, each of the two is one kernel launch.
    """

    def __init__(self, cam_to_world: Tensor, config: PoseConfig, use_cuda: bool) -> None:
        if cam_to_world.shape[1:] != (4, 4):
            raise SplatlabError(f"Poses must be [P, 4, 4], not {list(cam_to_world.shape)}")
        self._config = config
        self._bases = cam_to_world.detach().clone(memory_format=torch.contiguous_format)
        self._state = pose_deltas.PoseState.zeros(self._bases)
        self._poses = pose_deltas.poses_cuda if use_cuda else pose_deltas.poses_torch
        self._update = pose_deltas.update_cuda if use_cuda else pose_deltas.update_torch

    @property
    def deltas(self) -> Tensor:
        """`[P, 6]`: a translation and a rotation vector, both in the camera's own frame."""
        return self._state.deltas

    def cam_to_world(self) -> Tensor:
        """Every photo's refined pose, `[P, 4, 4]`."""
        return pose_deltas.refined_cam_to_world(self._bases, self.deltas)

    def poses(self, photo_ids: Sequence[int]) -> Poses:
        """The refined poses of a step's views. A photo may appear more than once."""
        return self._poses(self._bases, self.deltas, photo_ids)

    def gradient(self, photo_ids: Sequence[int], grads: Poses) -> Tensor:
        """The gradient `[P, 6]` of the deltas, given that of `poses(photo_ids)`."""
        return pose_deltas.delta_gradient(self._bases, self.deltas, photo_ids, grads)

    def update(
        self,
        photo_ids: Sequence[int],
        grads: Poses,
        progress: float,
        skip: Tensor,
        lr_scale: float = 1.0,
    ) -> None:
        """One Adam step on all deltas, at `progress` from 0 to 1 through the run.

        Nothing changes if `skip`, one float32 on the device, is nonzero. A view whose gradient is
        not finite is left out.
        """
        if skip.numel() != 1:
            raise SplatlabError(f"skip must have one element, not {skip.numel()}")
        config = self._config
        lr = config.lr * lr_scale * config.final_lr_fraction**progress
        self._update(self._bases, self._state, photo_ids, grads, skip, lr, config.weight_decay)

    def order_dependent(self) -> list[Tensor]:
        """The state that follows from a gradient which atomics have summed over the splats."""
        return [self._state.deltas, self._state.moment1, self._state.moment2]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._state._asdict().items()}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        state = self._state._asdict()
        for name, tensor in state.items():
            if name not in saved or saved[name].shape != tensor.shape:
                raise SplatlabError(
                    f"The saved poses do not fit this scene's {len(tensor)} training photos: "
                    f"`{name}` is missing or has another shape"
                )
        for name, tensor in state.items():
            tensor.copy_(saved[name])
