"""`splatlab render`: from a run or a splat file, and the options, to files."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from tqdm import tqdm

from splatlab.config.schema import ModelKind
from splatlab.data.cache import GIB
from splatlab.data.finder import stem
from splatlab.data.messages import counted, listing
from splatlab.errors import SplatlabError, require
from splatlab.files import Outputs, replacing, writing
from splatlab.geometry.camera import Camera
from splatlab.render import video
from splatlab.render.depth import DepthScale
from splatlab.render.options import RenderOptions
from splatlab.render.panorama import render_panorama
from splatlab.render.shots import plan_shots
from splatlab.render.subject import Subject, of_field, of_splats
from splatlab.run.reopen import Trained, reopen
from splatlab.run.saved_splats import open_splats, splats_of_run
from splatlab.splats.formats import is_splat_file
from splatlab.splats.renderer import Frame
from splatlab.training.device import choose_device, fresh_gpu

log = logging.getLogger(__name__)

_LONGEST_JPEG_SIDE = 65_500
_DEFAULT_FPS = 30
# By this, photo viewers know a JPEG for a panorama.
_PANORAMA_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:GPano="http://ns.google.com/photos/1.0/panorama/" '
    b'GPano:ProjectionType="equirectangular"/></rdf:RDF></x:xmpmeta>'
)


def render(path: str | Path, options: RenderOptions, overrides: Sequence[str] = ()) -> None:
    run = None if is_splat_file(path) else reopen(path, overrides)
    out = _destination(Path(path), run, options)
    if run is not None and run.config.model.kind is ModelKind.nerf:
        device = choose_device(run.config.trainer.accelerator)
        open_subject = partial(of_field, run, device)
    else:
        saved = splats_of_run(Path(path), run) if run else open_splats(path, overrides)
        require(run is None or saved.scene is not None, saved.why_no_scene)
        device, open_subject = saved.device, partial(of_splats, saved)
    with fresh_gpu(device):
        try:
            subject = open_subject(options.up)
            step = f" of step {run.checkpoint.steps_done}" if run else ""
            log.info("%-8s %s%s", "model", subject.label, step)
            _render_to(out, subject, options)
            if run and options.out is None:  # so that it does not outlast the run
                Outputs(out.parent).record([out])
        except torch.OutOfMemoryError as error:
            raise SplatlabError(
                "Out of GPU memory for the model itself. Free the GPU, raise "
                "data.memory_budget_gib, or set trainer.accelerator=cpu."
            ) from error
        if device.type == "cuda":
            peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
            log.info("peak GPU %.2f GiB (%.2f GiB reserved)", *(peak / GIB for peak in peaks))


def _destination(path: Path, run: Trained | None, options: RenderOptions) -> Path:
    if options.out is not None:
        return options.out.expanduser()
    if run is None:
        return path.expanduser().with_name(f"{path.stem}-{options.default_name}")
    if run.folder is None:
        raise SplatlabError(f"{path} is not the latest checkpoint of a run folder: add --out.")
    return run.folder.path / options.default_name


def _render_to(out: Path, subject: Subject, options: RenderOptions) -> None:
    shots, is_panorama, stated_fps = plan_shots(subject, options)
    if is_panorama:
        subject = subject._replace(render=partial(render_panorama, subject.render))
    cameras = list(shots.values())
    largest = max(cameras, key=lambda camera: camera.frame.area)
    _check_size(largest, out, options)
    files = [out] if options.is_video or options.is_one_still else _still_files(out, list(shots))
    with_values = options.depth and not options.is_video
    _check_free(files + [file.with_suffix(".npy") for file in files if with_values], options)

    frames = _frames(subject, cameras, options.depth)
    if options.is_video:
        size, fps = (largest.width, largest.height), options.fps or stated_fps or _DEFAULT_FPS
        video.write_video(out, (frame.rgb for frame in frames), size, fps)
    else:
        for file, frame in zip(files, frames, strict=True):
            _write_still(file, frame, _PANORAMA_XMP if is_panorama else b"")
    count = counted(len(cameras), "frame")
    log.info("%-8s %s: %s of %d×%d", "wrote", out, count, largest.width, largest.height)


def _frames(subject: Subject, cameras: list[Camera], with_depth: bool) -> Iterator[Frame]:
    """With depth, the colours show it, and its values are in the input's units."""
    unit = 1 / subject.frame.scale
    if with_depth:
        scale = DepthScale.spanning(subject.render, cameras)
        log.info("%-8s red at %.4g, blue at %.4g", "depth", scale.near * unit, scale.far * unit)
    for camera in tqdm(cameras, "Rendering", unit="frame", leave=False, disable=None):
        frame = subject.render(camera, with_depth)
        if frame.depth is not None:
            frame = Frame(scale.colored(frame.depth), frame.depth * np.float32(unit))
        yield frame


def _check_size(camera: Camera, out: Path, options: RenderOptions) -> None:
    if options.is_video:
        video.check_size(camera.width, camera.height)
    elif options.is_one_still and out.suffix.lower() != ".png":
        require(
            max(camera.width, camera.height) <= _LONGEST_JPEG_SIDE,
            f"JPEG holds at most {_LONGEST_JPEG_SIDE:,} pixels a side. Use .png.",
        )
    needed = camera.frame.area * (14 if options.depth else 7)  # bytes, with the encoder's copy
    free = psutil.virtual_memory().available
    require(
        needed <= free,
        f"A frame of {camera.width}×{camera.height} needs {needed / GIB:.1f} GiB of RAM, and "
        f"{free / GIB:.1f} GiB are free.",
    )


def _still_files(folder: Path, names: list[str]) -> list[Path]:
    stems = [stem(name) for name in names]
    return [folder / f"{name}.png" for name in (stems if len({*stems}) == len(names) else names)]


def _check_free(files: list[Path], options: RenderOptions) -> None:
    taken = [str(file) for file in files if os.path.lexists(file)]
    require(
        options.overwrite or not taken,
        f"This would replace {listing(taken, 3)}. Choose another --out, or add --overwrite.",
    )


def _write_still(path: Path, frame: Frame, xmp: bytes) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            image = Image.fromarray(frame.rgb)
            image.save(scratch, quality=92, subsampling=0, compress_level=3, xmp=xmp)
        if frame.depth is not None:
            with replacing(path.with_suffix(".npy")) as scratch:
                np.save(scratch, frame.depth)
