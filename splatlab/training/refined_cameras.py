"""A scene's cameras after pose refinement."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from splatlab.data.scene import Scene
from splatlab.geometry.alignment import align_cameras
from splatlab.geometry.camera import Camera


def refined_cameras(scene: Scene, trained: Tensor) -> list[Camera]:
    """Every photo's camera, given the refined training poses `[P, 4, 4]`.

    The others follow the similarity that takes the given training poses to the refined ones,
    and so the drift of the scene. Nothing is fitted to a held-out photo.
    """
    given = np.stack([photo.camera.cam_to_world for photo in scene.photos])
    train_ids, refined = list(scene.train_ids), trained.double().cpu().numpy()
    poses = align_cameras(given[train_ids], refined).apply(given)
    poses[train_ids] = refined
    return [
        replace(photo.camera, cam_to_world=pose)
        for photo, pose in zip(scene.photos, poses, strict=True)
    ]
