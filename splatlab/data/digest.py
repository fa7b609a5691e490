"""Tell whether two runs trained on the same photos and cameras."""

import hashlib

import numpy as np

from splatlab.data.scene import Scene
from splatlab.files import fingerprint

SAMPLED_BYTES = 2**16  # of each photo's files


def scene_digest(scene: Scene) -> str:
    """It follows the files' contents, so it stays the same when the scene is moved or copied."""
    digest = hashlib.sha256(scene.colors.tobytes())
    for photo in {photo.shot: photo for photo in scene.photos}.values():
        files = [fingerprint(path, SAMPLED_BYTES) for path in photo.source.files]
        lens = photo.source.stated_lens
        numbers = [*photo.shot_to_world.flat, lens.fx, lens.fy, lens.cx, lens.cy]
        rounded = np.rint(np.multiply(numbers, 1e4)).astype(np.int64)  # the same on any machine
        digest.update(ascii((photo.shot, files, lens.model, lens.terms, rounded.tolist())).encode())
    return digest.hexdigest()[:12]
