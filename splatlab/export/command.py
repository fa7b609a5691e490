"""`splatlab export`: a run's splats and cameras, in the input's coordinates."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from splatlab.data.colmap_writer import write_colmap
from splatlab.data.finder import stem
from splatlab.data.lens import COLMAP_MODELS, Lens
from splatlab.data.scene import Photo
from splatlab.errors import SplatlabError
from splatlab.export.files import EXPORTED
from splatlab.files import writing
from splatlab.geometry.camera import Camera
from splatlab.geometry.frame import WorldFrame
from splatlab.run.cameras import trained_cameras
from splatlab.run.reopen import Trained, reopen
from splatlab.splats.formats import write_ply, write_splat, write_spz
from splatlab.training.scenes import open_scene

log = logging.getLogger(__name__)

_WRITERS = {"ply": write_ply, "splat": write_splat, "spz": write_spz}


def export(
    path: str | Path, formats: Sequence[str], out: Path | None = None, overrides: Sequence[str] = ()
) -> None:
    """Writes `splats.<format>` and `sparse/0`. Only the latter needs the scene."""
    run = reopen(path, overrides)
    if out is None:
        if run.folder is None:
            raise SplatlabError(f"{path} is not the latest checkpoint of a run folder: add --out.")
        out = run.folder.exports
    gaussians, frame = run.checkpoint.gaussians, run.checkpoint.frame
    for name, write in _WRITERS.items():
        if name in formats:
            file = out / EXPORTED[name]
            count = write(file, gaussians, frame, antialiased=run.config.model.antialiased)
            log.info("%s: %s splats of step %d", file, f"{count:,}", run.checkpoint.steps_done)
    if "colmap" in formats:
        _export_cameras(run, out / EXPORTED["colmap"])


def _export_cameras(run: Trained, folder: Path) -> None:
    scene = open_scene(run.config.data, torch.device("cpu"), run.checkpoint)
    if scene.reconstruction.resolve().is_relative_to(folder.parent.resolve()):
        raise SplatlabError(f"{folder.parent} holds the scene's own model. Choose another --out.")
    cameras = trained_cameras(run, scene)
    lenses = [photo.source.stated_lens for photo in scene.photos]
    if lost := {term for lens in set(lenses) for term in _terms_beyond_colmap(lens)}:
        log.warning("%s lacks %s, which no COLMAP model takes.", folder, ", ".join(sorted(lost)))

    seeds = slice(0 if scene.points_are_random else None)
    with writing(folder):
        write_colmap(
            folder,
            [_file_name(photo) for photo in scene.photos],
            [_in_input_frame(camera, scene.frame) for camera in cameras],
            scene.frame.to_input(scene.points[seeds]),
            scene.colors[seeds],
            lenses,
        )
    log.info("%s: %d %scameras", folder, len(cameras), "refined " * run.config.model.pose_opt)


def _terms_beyond_colmap(lens: Lens) -> set[str]:
    return dict(lens.terms).keys() - COLMAP_MODELS[lens.to_colmap()[0]].split()


def _file_name(photo: Photo) -> str:
    """NeRF's scenes list their photos without the extension, which COLMAP's tools need."""
    return photo.name + (photo.source.color.path.suffix if stem(photo.name) == photo.name else "")


def _in_input_frame(camera: Camera, frame: WorldFrame) -> Camera:
    pose = camera.cam_to_world.copy()
    pose[:3, 3] = frame.to_input(camera.center)
    return replace(camera, cam_to_world=pose)
