"""What the renders look like: the worst held-out view, and crops across tile seams."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image

from splatlab.report.comparison import Comparison
from splatlab.report.plots import Picture
from splatlab.report.runs import Run

_WHITE_HOT = 0.25  # the mean absolute error, in 0..1, at the top of the colour scale
_SIDE, _MARGIN = 256, 8  # pixels, as shown

WORST_LEGEND = (
    "The photo is on the left and its plain render on the right, for the first seed. The PSNR is "
    "that view's highest, with or without corrections."
)
SEAM_LEGEND = (
    "Each strip shows the first held-out photo, its render, and their absolute difference from 0 "
    f"(black) to {_WHITE_HOT} (pale yellow), for the first seed. In a tiled run, four tiles meet "
    "where the ticks point."
)


def worst_views(comparison: Comparison) -> Iterator[Picture]:
    for index, (label, run) in enumerate(_first_runs(comparison)):
        if name := run.metrics.get("worst_view"):
            with suppress(OSError):
                jpeg = (run.folder.seams / "worst.jpg").read_bytes()
                caption = f"{label}: {name}, {run.metrics['worst_view_psnr']:.1f} dB"
                yield Picture(f"worst-{index}", caption, jpeg, "jpeg")


def seam_pictures(comparison: Comparison) -> Iterator[Picture]:
    """For each point where tiles met, the runs that had a seam there, after the untiled ones."""
    runs = _first_runs(comparison)
    grids = [run.metrics.get("grid") or 1 for _, run in runs]
    # A run stores its crop at 1/n of the photo, for the smallest n that divides its grid.
    points = {next(n for n in range(2, g + 1) if g % n == 0) for g in grids if g > 1}
    for n in sorted(points):
        place = "the photo's centre" if n == 2 else f"the point 1/{n} of the way across and down"
        for index, ((label, run), grid) in enumerate(zip(runs, grids, strict=True)):
            if (grid == 1 or grid % n == 0) and (png := _strip(run.folder.seams / f"{n}.png")):
                yield Picture(f"seam-{n}-{index}", f"{label}: a crop around {place}", png)


def _first_runs(comparison: Comparison) -> list[tuple[str, Run]]:
    variants = () if comparison.is_average else comparison.variants
    return [(variant.label, run) for variant in variants for run in variant.finished[:1]]


def _strip(path: Path) -> bytes | None:
    try:
        with Image.open(path) as image:
            photo, render = np.split(np.asarray(image.convert("RGB")), 2, axis=1)
    except (OSError, ValueError):
        return None
    error = np.abs(photo / 255 - render / 255).mean(2)
    heat = colormaps["inferno"](error / _WHITE_HOT, bytes=True)[..., :3]
    file = io.BytesIO()
    Image.fromarray(np.hstack([_framed(crop) for crop in (photo, render, heat)])).save(file, "PNG")
    return file.getvalue()


def _framed(crop: np.ndarray) -> np.ndarray:
    """Enlarged, with ticks in a margin: a line drawn across would hide the seam."""
    zoom = max(1, _SIDE // len(crop))
    margins = ((_MARGIN, _MARGIN), (_MARGIN, _MARGIN), (0, 0))
    framed = np.pad(crop.repeat(zoom, 0).repeat(zoom, 1), margins, constant_values=255)
    middle = slice(len(framed) // 2 - 1, len(framed) // 2 + 1)
    for edge in (slice(1, _MARGIN), slice(-_MARGIN, -1)):
        framed[edge, middle] = framed[middle, edge] = 0
    return framed
