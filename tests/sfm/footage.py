"""Photos and videos of a mottled corner, from known poses."""

import cv2
import numpy as np
import pytest
from PIL import Image

from splatlab.geometry.upright import look_at

WIDTH, HEIGHT, FOCAL = 256, 192, 256
METRES_A_DEGREE = 110852, 96486  # of latitude and of longitude, at 30°


def mottled(seed, size=(512, 512)):
    noise = np.random.default_rng(seed).normal(size=(*size, 3)).astype(np.float32)
    smooth = cv2.GaussianBlur(noise, (0, 0), 4)
    return (128 + 60 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)


WALLS = np.concatenate([mottled(seed) for seed in range(3)])


def poses(count):
    angles, up = np.linspace(0.4, 1.2, count), np.array([0, 0, 1.0])
    eyes = np.column_stack([4 * np.cos(angles), 4 * np.sin(angles), 2 + np.sin(5 * angles) / 3])
    return np.stack([look_at(eye, np.array([0.3, 0.3, 0.6]), up) for eye in eyes])


def photo(pose, width=WIDTH, height=HEIGHT, focal=FOCAL):
    """Of the planes x = 0, y = 0 and z = 0."""
    x, y = np.meshgrid(np.arange(width) + 0.5 - width / 2, np.arange(height) + 0.5 - height / 2)
    return _traced(pose, np.stack([x, y, np.full_like(x, focal)], -1))


def panorama(pose, height=384):
    angles = (np.arange(2 * height) + 0.5) * np.pi / height
    yaw, pitch = np.meshgrid(angles - np.pi, angles[:height] - np.pi / 2)
    level = np.cos(pitch)
    return _traced(pose, np.stack([level * np.sin(yaw), np.sin(pitch), level * np.cos(yaw)], -1))


def gps_tags(metres):
    """For a place east, north and up of 30° S, 70° W at sea level."""
    south, west = 30 - metres[1] / METRES_A_DEGREE[0], 70 - metres[0] / METRES_A_DEGREE[1]
    exif = Image.Exif()
    latitude, longitude = ((d // 1, 60 * d % 60 // 1, 3600 * d % 60) for d in (south, west))
    exif.get_ifd(0x8825).update({1: "S", 2: latitude, 3: "W", 4: longitude, 6: metres[2]})
    return exif


def metres_of(latitude, longitude, altitude):
    north, east = np.multiply((latitude + 30, longitude + 70), METRES_A_DEGREE)
    return np.array([east, north, altitude])


def _traced(pose, rays):
    rays = rays @ pose[:3, :3].T
    reach = pose[:3, 3] / np.maximum(-rays, 1e-9)
    wall, hits = reach.argmin(-1), pose[:3, 3] + reach.min(-1, keepdims=True) * rays
    u, v = (np.take_along_axis(hits, (wall[..., None] + k) % 3, -1)[..., 0] for k in (1, 2))
    maps = (110 * u).astype("f4"), (110 * v + 512 * wall).astype("f4")
    return Image.fromarray(cv2.remap(WALLS, *maps, cv2.INTER_LINEAR))


def write_video(path, images, rotation=0, options=None):
    with pytest.importorskip("av").open(str(path), "w", options=options) as file:
        from av import VideoFrame

        stream = file.add_stream("libx264", 30, {"crf": "14", "preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = images[0].size
        stream.set_display_rotation(rotation)
        for image in images:
            file.mux(stream.encode(VideoFrame.from_image(image)))
        file.mux(stream.encode())
    return path
