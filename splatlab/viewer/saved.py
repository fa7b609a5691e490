"""`splatlab view`: showing a run or a PLY until Ctrl-C."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from splatlab.config.schema import Accelerator
from splatlab.data.decode import decode
from splatlab.errors import SplatlabError, require
from splatlab.run.cameras import trained_cameras
from splatlab.run.reopen import reopen
from splatlab.splats.formats import read_splats
from splatlab.splats.formats.placement import load_placement
from splatlab.splats.renderer import SplatRenderer
from splatlab.training.device import choose_device
from splatlab.training.scenes import open_scene
from splatlab.viewer.bearings import from_cameras, from_splats
from splatlab.viewer.server import listening, url_of
from splatlab.viewer.subject import Photos, Subject
from splatlab.viewer.tabs import Tabs

log = logging.getLogger(__name__)

_GUESSED = "With no cameras, up is a guess: --up sets it."


def view(
    path: Path,
    overrides: Sequence[str],
    up: Sequence[float] | None,
    host: str,
    port: int | None,
    max_splats: int,
) -> None:
    require(max_splats >= 1, f"--max-splats must be 1 or more, not {max_splats}.")
    with listening(host, port) as server:
        tabs = Tabs(server, max_splats)
        subject = open_subject(path, overrides, None if up is None else np.array(up))
        for note in subject.notes:
            log.warning("%s", note)
        with suppress(KeyboardInterrupt):
            log.info("The viewer is at %s (Ctrl-C ends it)", url_of(server))
            while True:
                if tabs.asked.wait(0.5):  # an endless wait may not hear Ctrl-C
                    tabs.serve(subject)


def open_subject(
    path: Path, overrides: Sequence[str] = (), up: np.ndarray | None = None
) -> Subject:
    suffix = "" if path.is_dir() else path.suffix.lower()
    require(suffix not in (".splat", ".spz"), f"The viewer reads runs and PLY files, not {suffix}.")
    try:
        if suffix != ".ply":
            return _open_run(path, overrides, up)
        require(not overrides, f"A PLY has no settings to override: {' '.join(overrides)}")
        return _open_ply(path, up)
    except torch.OutOfMemoryError as error:
        raise SplatlabError(
            "The splats do not fit in the GPU's free memory. An empty CUDA_VISIBLE_DEVICES= "
            "shows them without it."
        ) from error


def _open_run(path: Path, overrides: Sequence[str], up: np.ndarray | None) -> Subject:
    run = reopen(path, overrides)
    config, checkpoint = run.config, run.checkpoint
    gaussians, device = checkpoint.gaussians, choose_device(config.trainer.accelerator)
    notes: tuple[str, ...] = ()
    try:
        scene = open_scene(config.data, torch.device("cpu"), checkpoint)
    except SplatlabError as error:
        photos, origin = None, checkpoint.frame.to_training(np.zeros(3))
        bearings = from_splats(gaussians, origin, up)
        notes = (f"No cameras: {error}", *([_GUESSED] if up is None else []))
    else:
        cameras = trained_cameras(run, scene)
        grid = checkpoint.totals["grid"]
        photos = Photos(scene, cameras, lambda index: decode(scene.photos[index].source), grid)
        bearings = from_cameras(cameras, scene.points, up)
    background = config.model.background.settled(photos is not None and photos.scene.has_alpha)
    renderer = SplatRenderer.on(
        device, gaussians, config.model.antialiased, config.kernels, background.evaluation_color
    )
    return Subject(str(path), renderer, bearings, photos, checkpoint.steps_done, notes)


def _open_ply(path: Path, up: np.ndarray | None) -> Subject:
    gaussians, frame, antialiased, _ = read_splats(path)
    renderer = SplatRenderer.on(choose_device(Accelerator.auto), gaussians, antialiased)
    origin = frame.to_training(np.array(load_placement(path).offset))
    bearings = from_splats(gaussians, origin, up)
    return Subject(str(path), renderer, bearings, notes=(_GUESSED,) if up is None else ())
