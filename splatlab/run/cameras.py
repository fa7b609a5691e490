"""The cameras that a run's splats were fitted to."""

import torch

from splatlab.corrections.poses import PoseRefiner
from splatlab.data.scene import Scene
from splatlab.geometry.camera import Camera
from splatlab.run.reopen import Trained
from splatlab.training.refined_cameras import refined_cameras


def trained_cameras(run: Trained, scene: Scene) -> list[Camera]:
    """Of each photo, in the training frame: refined if the run refined them, else as given."""
    cameras = [photo.camera for photo in scene.photos]
    if not run.config.model.pose_opt:
        return cameras
    like = torch.zeros(0, dtype=torch.float64)
    refiner = PoseRefiner.of_scene(scene, run.config.model.poses, like, use_cuda=False)
    refiner.load_state_dict(run.checkpoint.model["poses"])
    return refined_cameras(scene, refiner.cam_to_world())
