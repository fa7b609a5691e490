"""`splatlab export`: from a run or a splat file to files for other tools, or for a client."""

import logging
import tempfile
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from splatlab.data.messages import counted
from splatlab.errors import SplatlabError, require
from splatlab.export import transform
from splatlab.export.cameras import write_cameras
from splatlab.export.clean import find_clutter
from splatlab.export.cost import Yardstick
from splatlab.export.crop import CropBox, subject_box
from splatlab.export.destination import claimed_folder, require_free
from splatlab.export.options import AUTO, DEFAULT_FORMATS, EXPORTED, ExportOptions
from splatlab.export.page import write_page
from splatlab.export.web_viewer import WebViewer, load_web_viewer
from splatlab.geometry import sh
from splatlab.geometry.alignment import Similarity
from splatlab.geometry.bearings import Bearings
from splatlab.run.saved_splats import UP_IS_A_GUESS, SavedSplats, open_splats
from splatlab.splats import formats as splat_formats
from splatlab.splats.formats.placement import Transform, save_transform
from splatlab.splats.formats.sog import encoding_device
from splatlab.splats.gaussians import Gaussians
from splatlab.splats.rotation import rotated
from splatlab.training.device import fresh_gpu

log = logging.getLogger(__name__)

_WRITERS = {
    "ply": splat_formats.write_ply,
    "splat": splat_formats.write_splat,
    "spz": splat_formats.write_spz,
    "glb": splat_formats.write_glb,
}
_PAGE_DISTANCE = 4  # of a camera from the subject: the page's controls expect about metres


def export(
    path: str | Path,
    formats: Sequence[str] | None = None,
    out: Path | None = None,
    overrides: Sequence[str] = (),
    options: ExportOptions | None = None,
) -> None:
    options = options or ExportOptions(overwrite=out is not None)
    if out and not options.overwrite and not splat_formats.is_splat_file(path):
        require_free(out, formats or DEFAULT_FORMATS)  # before the run is read, which takes long
    saved = open_splats(path, overrides)
    if formats is None:
        formats = [name for name in DEFAULT_FORMATS if name != "colmap" or saved.run or saved.scene]
    with fresh_gpu(saved.device):
        export_splats(saved, formats, out, options)


def export_splats(
    saved: SavedSplats, formats: Sequence[str], out: Path | None, options: ExportOptions
) -> list[str]:
    """Returns a line about each splat file, as it was logged."""
    job, lines = _Export(saved, options), []
    with claimed_folder(saved, out, formats, options.overwrite) as folder:
        viewer = load_web_viewer() if "html" in formats else None  # fail before the slow part
        try:
            for name, file in EXPORTED.items():
                if name == "colmap" and name in formats:
                    write_cameras(folder / file, saved, job.similarity)
                    save_transform((folder / file).parent, job.record)
                elif name in formats:
                    lines.append(job.write(name, folder / file, viewer))
                    log.info("%s", lines[-1])
        except torch.OutOfMemoryError as error:
            raise SplatlabError(
                "Out of GPU memory. Free the GPU, or add trainer.accelerator=cpu."
            ) from error
    return lines


class _Export:
    """Splats are chosen in the run's training coordinates, and moved as each file is written."""

    def __init__(self, saved: SavedSplats, options: ExportOptions) -> None:
        self._saved, self._options = saved, options
        degree, stored = options.sh_degree, saved.gaussians.sh_degree
        if degree is not None and degree > stored:
            log.warning(
                "--sh-degree %d changes nothing: the splats have degree %d.", degree, stored
            )
        if options.clean:
            saved.required_scene("--clean")
        self._scale = transform.scale_factor(saved, options.scale)
        self.similarity = transform.scaled(self._scale)
        if options.upright:
            self.similarity = transform.levelled(saved, self._bearings, self._scale)
        self.record = self._record()

    def write(self, name: str, path: Path, viewer: WebViewer | None) -> str:
        yardstick, gaussians = self._yardstick, self._chosen
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            splat_file = Path(scratch, "splats.sog") if name == "html" else path
            if viewer and name == "html":
                count = self._write_page(path, splat_file, viewer, gaussians)
            else:
                count = self._write_splats(path, gaussians, self.similarity, self.record)
            step = "" if self._saved.step is None else f" of step {self._saved.step}"
            size = tqdm.format_sizeof(path.stat().st_size, "B")
            line = f"{path}: {count:,} splats{step}, {size} in {time.monotonic() - start:.1f} s"
            if yardstick is None or not count:
                return line
            read_back = splat_formats.read_splats(splat_file, self._saved.frame, quiet=True)
        return f"{line}, costs {round(yardstick.cost(read_back.gaussians), 2) + 0:.2f} dB"

    def _write_splats(
        self, path: Path, gaussians: Gaussians, similarity: Similarity, record: Transform | None
    ) -> int:
        saved, frame = self._saved, similarity.move_frame(self._saved.frame)
        gaussians, antialiased = rotated(gaussians, similarity.rotation), saved.antialiased
        if path.suffix == ".sog":
            trained = [saved.cameras[i] for i in saved.scene.train_ids] if saved.scene else []
            cameras = transform.rotated_cameras(trained, similarity.rotation)
            device = encoding_device(gaussians, saved.device)
            count = splat_formats.write_sog(
                path, gaussians, frame, antialiased=antialiased, cameras=cameras, device=device
            )
        else:
            count = _WRITERS[path.suffix[1:]](path, gaussians, frame, antialiased=antialiased)
        save_transform(path, record)
        return count

    def _write_page(self, path: Path, sog: Path, viewer: WebViewer, gaussians: Gaussians) -> int:
        """The page is upright whatever the other files are."""
        saved, bearings = self._saved, self._bearings
        scale = self._scale if self._scale != 1 else _PAGE_DISTANCE * saved.frame.scale
        similarity = transform.levelled(saved, bearings, scale)
        count = self._write_splats(
            sog, gaussians, similarity, Transform(similarity, saved.frame, True)
        )
        if self._box is not None:
            bearings = self._box.framed(saved, bearings)
        view = similarity.move_points(
            saved.frame.to_input(np.stack([bearings.eye, bearings.focus]))
        )
        write_page(path, viewer, sog, view, saved.name, saved.background)
        return count

    def _record(self) -> Transform | None:
        saved, before, upright = self._saved, self._saved.transform, self._options.upright
        if not upright and self._scale == 1:
            return before
        upright = upright or bool(before and before.is_upright)
        if before is None or saved.scene is not None:
            return Transform(self.similarity, saved.frame, upright)
        return Transform(self.similarity @ before.similarity, before.source, upright)

    @cached_property
    def _bearings(self) -> Bearings:
        if self._options.up is None and not self._saved.knows_up:
            log.warning("%s", UP_IS_A_GUESS)
        return self._saved.bearings(self._options.up)

    @cached_property
    def _box(self) -> CropBox | None:
        saved, crop = self._saved, self._options.crop
        if crop != AUTO:
            return None if crop is None else CropBox(self.similarity, *np.reshape(crop, (2, 3)))
        box = subject_box(saved, transform.levelled(saved, self._bearings, self._scale))
        log.info("%-8s with --upright, this box is --crop=%s", "crop", box)
        return box

    @cached_property
    def _in_box(self) -> Tensor | None:
        if self._box is None:
            return None
        inside = self._box.holds(self._saved)
        if not inside.any():
            hint = subject_box(self._saved, self.similarity)
            raise SplatlabError(f"No splat lies in that box. The subject is in --crop={hint}")
        log.info("%-8s keeps %s of %s splats", "crop", f"{inside.sum():,}", f"{len(inside):,}")
        return inside

    @cached_property
    def _chosen(self) -> Gaussians:
        keep, degree = self._in_box, self._options.sh_degree
        if self._options.clean:
            barely_seen, floaters = find_clutter(self._saved)
            keep = torch.ones_like(floaters) if keep is None else keep
            log.info(
                "%-8s removes %s and %s",
                "clean",
                counted(int((keep & floaters).sum()), "floater"),
                counted(int((keep & barely_seen).sum()), "barely seen splat"),
            )
            keep = keep & ~(barely_seen | floaters)
            require(bool(keep.any()), "--clean leaves no splat: the photos do not show them.")
        gaussians = self._rows(keep)
        bases = None if degree is None else sh.basis_count(degree) - 1
        return gaussians._replace(sh_rest=gaussians.sh_rest[:, :bases].contiguous())

    @cached_property
    def _yardstick(self) -> Yardstick | None:
        if self._options.psnr is False:
            return None
        cropped = None if self._in_box is None else self._rows(self._in_box)
        return Yardstick.of(self._saved, cropped, insist=bool(self._options.psnr))

    def _rows(self, keep: Tensor | None) -> Gaussians:
        gaussians = self._saved.gaussians
        return gaussians if keep is None else gaussians.map(lambda values: values[keep])
