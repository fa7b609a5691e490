"""How the lattice kernels are cut into blocks: by default, or as calibrated for this GPU."""

import json
import logging
import math
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from splatlab.files import cache_dir, replacing
from splatlab.ops.bilagrid.reference import Window
from splatlab.ops.kernel import sm_count

log = logging.getLogger(__name__)

# These follow csrc/bilagrid_lattice.cu and csrc/bilagrid_sums.cuh.
MAX_LEVELS = 16
MAX_FORWARD_WARPS, MAX_BACKWARD_WARPS = 8, 4
_WARP_ROWS = 4
_TABLE_BYTES = _WARP_ROWS * 7 * 16  # for a warp and a level
_STAGE_BYTES = _WARP_ROWS * 72 * 16  # for a warp

_FORMAT = 1
_MAX_CHUNKS = 1024

GridShape = tuple[int, int, int]  # levels, height, width


class BlockShape(NamedTuple):
    warps: int  # each takes 4 rows of pixels
    chunks: int  # the most runs of 32 columns that a block takes


DEFAULT_SHAPES = BlockShape(3, 5), BlockShape(2, 10)  # forward and backward


class Calibrated(NamedTuple):
    pixels: int
    grid: GridShape
    forward: BlockShape
    backward: BlockShape


class Launch(NamedTuple):
    blocks: tuple[int, int, int]
    threads: int
    shared: int
    sizes: tuple[int, ...]  # the kernel's arguments from H on


class Problem(NamedTuple):
    """`images` crops of `height` × `width` pixels. If `moving`, each has an offset of its own."""

    grid: GridShape
    images: int
    height: int
    width: int
    window: Window
    moving: bool = False

    @property
    def pixels(self) -> int:
        return self.images * self.height * self.width

    def launch(self, shape: BlockShape, backward: bool) -> Launch:
        levels, nodes_y, nodes_x = self.grid
        photo_width, photo_height, x0, y0 = self.window
        cells_x, columns = self._cells(x0, self.width, photo_width, nodes_x)
        cells_y, rows = self._cells(y0, self.height, photo_height, nodes_y)
        parts_x = math.ceil(columns / (32 * shape.chunks))
        parts_y = math.ceil(rows / (_WARP_ROWS * shape.warps))
        columns = 32 * math.ceil(columns / (32 * parts_x))
        image = (self.height, self.width, photo_height, photo_width, y0, x0)
        return Launch(
            blocks=(cells_x * parts_x, cells_y * parts_y, self.images),
            threads=32 * shape.warps,
            shared=shape.warps * (levels * _TABLE_BYTES + backward * _STAGE_BYTES),
            sizes=(nodes_y, nodes_x, *image, parts_y, parts_x, columns),
        )

    def _cells(self, origin: int, size: int, photo: int, nodes: int) -> tuple[int, int]:
        """Along one axis: how many cells a crop can touch, and its most pixels in one of them."""
        cells, last = nodes - 1, max(photo - 1, 1)
        if self.moving:
            touched = min((size - 1) * cells // last + 2, cells)
        else:
            low, high = (min(at * cells // last, cells - 1) for at in (origin, origin + size - 1))
            touched = high - low + 1
        return touched, min(last // cells + 1, size)


@lru_cache(maxsize=4096)
def plan(problem: Problem, device: torch.device) -> tuple[Launch, Launch] | None:
    """The forward and backward launches, or None for what the lattice kernels cannot take."""
    levels, nodes_y, nodes_x = problem.grid
    # The kernels place pixels and nodes in 32 bits.
    reach = max((problem.window.width + 1) * nodes_x, (problem.window.height + 1) * nodes_y)
    reach = max(reach, 12 * math.prod(problem.grid))
    if levels > MAX_LEVELS or reach >= 2**30 or problem.pixels == 0:
        return None

    def distance(case: Calibrated) -> float:
        return abs(math.log2(case.pixels / problem.pixels))

    near = [case for case in load(device) if case.grid == problem.grid and distance(case) <= 1]
    forward, backward = min(near, key=distance)[2:] if near else DEFAULT_SHAPES
    launches = problem.launch(forward, backward=False), problem.launch(backward, backward=True)
    return launches if all(max(launch.blocks[1:]) < 2**16 for launch in launches) else None


def gpu_name(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, {sm_count(device)} multiprocessors"


def calibration_path(device: torch.device) -> Path:
    slug = re.sub(r"\W+", "-", gpu_name(device)).lower()
    return cache_dir("calibration") / f"bilagrid-{slug}.json"


def store(cases: list[Calibrated], device: torch.device) -> Path:
    path = calibration_path(device)
    content = {"format": _FORMAT, "card": gpu_name(device), "cases": [c._asdict() for c in cases]}
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content) + "\n", "utf-8")
    load.cache_clear()
    plan.cache_clear()
    return path


@cache
def load(device: torch.device) -> list[Calibrated]:
    path = calibration_path(device)
    try:
        content = json.loads(path.read_bytes())
        if (content["format"], content["card"]) != (_FORMAT, gpu_name(device)):
            raise ValueError("it was made for another GPU or version")
        return [_parse(case) for case in content["cases"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        log.warning("Ignoring the calibration %s: %r. Run `splatlab calibrate`.", path, error)
        return []


def _parse(case: dict) -> Calibrated:
    def whole(value: object, limit: int = 2**40) -> int:
        if type(value) is not int or not 1 <= value <= limit:
            raise ValueError(f"{value!r} is not a whole number from 1 to {limit}")
        return value

    def shape(name: str, most_warps: int) -> BlockShape:
        warps, chunks = case[name]
        return BlockShape(whole(warps, most_warps), whole(chunks, _MAX_CHUNKS))

    levels, height, width = map(whole, case["grid"])
    return Calibrated(
        whole(case["pixels"]),
        (levels, height, width),
        shape("forward", MAX_FORWARD_WARPS),
        shape("backward", MAX_BACKWARD_WARPS),
    )
