"""`--format colmap`: the cameras that the splats were fitted to, in the export's coordinates."""

import logging
from dataclasses import replace
from pathlib import Path

from splatlab.data.colmap_writer import write_colmap
from splatlab.data.finder import stem
from splatlab.data.lens import COLMAP_MODELS, Lens
from splatlab.data.scene import Photo
from splatlab.files import writing
from splatlab.geometry.alignment import Similarity
from splatlab.run.saved_splats import SavedSplats, whole_photos

log = logging.getLogger(__name__)

COLMAP_FILES = ("cameras.bin", "images.bin", "points3D.bin")


def write_cameras(folder: Path, saved: SavedSplats, similarity: Similarity) -> None:
    """One camera for each photo as it was taken, however many views training cut it into."""
    scene = saved.required_scene("--format colmap")
    photos = {photo.shot: photo for photo in scene.photos}
    names, cameras, lenses = [], [], []
    for shot, camera in whole_photos(scene, saved.cameras).items():
        photo, pose = photos[shot], camera.cam_to_world.copy()
        pose[:3, 3] = scene.frame.to_input(camera.center)
        names.append(_file_name(photo))
        cameras.append(replace(camera, cam_to_world=similarity.apply(pose)))
        lenses.append(photo.source.stated_lens)
    if lost := {term for lens in set(lenses) for term in _terms_beyond_colmap(lens)}:
        log.warning("%s lacks %s, which no COLMAP model takes.", folder, ", ".join(sorted(lost)))

    seeds = slice(0 if scene.points_are_random else None)
    points = similarity.move_points(scene.frame.to_input(scene.points[seeds]))
    with writing(folder):
        write_colmap(folder, names, cameras, points, scene.colors[seeds], lenses)
    is_refined = saved.run is not None and saved.config.model.pose_opt
    log.info("%s: %d %scameras", folder, len(cameras), "refined " * is_refined)


def _terms_beyond_colmap(lens: Lens) -> set[str]:
    return dict(lens.terms).keys() - COLMAP_MODELS[lens.to_colmap()[0]].split()


def _file_name(photo: Photo) -> str:
    """NeRF's scenes list their photos without the extension, which COLMAP's tools need."""
    return photo.shot + (photo.source.color.path.suffix if stem(photo.shot) == photo.shot else "")
