"""`splatlab calibrate`: finds this GPU's best launch shapes for the bilateral grid."""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from splatlab.errors import SplatlabError
from splatlab.ops.bilagrid import cuda, launch
from splatlab.ops.bilagrid.launch import BlockShape, Calibrated, GridShape, Launch, Problem
from splatlab.ops.bilagrid.reference import Window

IMAGE_SIZES = [(400, 300), (600, 600), (1440, 1080), (2560, 1700), (4000, 3000)]
GRID_SHAPES = [(8, 16, 16), (4, 8, 8)]
_WARPS, _CHUNKS = (1, 2, 3, 4, 6, 8), (1, 2, 3, 5, 10, 20)
_LAUNCHES, _REPLAYS = 8, 5


def run() -> int:
    if not torch.cuda.is_available():
        raise SplatlabError("Calibration times CUDA kernels, and torch finds no GPU here.")
    calibrate(torch.device("cuda", torch.cuda.current_device()), _graph_milliseconds)
    return 0


def calibrate(device: torch.device, milliseconds: Callable[[Callable[[], None]], float]) -> None:
    """Time every case with `milliseconds`, print a table, and store the best shapes."""
    print(f"{launch.gpu_name(device)}: forward + backward; shapes are warps×chunks")
    print(f"{'image':>10}{'grid':>9}{'default ms':>17}{'best ms':>17}{'shapes':>13}{'ratio':>7}")
    cases = []
    for (width, height), grid in product(IMAGE_SIZES, GRID_SHAPES):
        problem = Problem(grid, 1, height, width, Window(width, height))
        grids, rgb = torch.rand(1, 12, *grid, device=device), _image(width, height, device)
        d_out, d_grids, out = torch.randn_like(rgb), torch.zeros_like(grids), torch.empty_like(rgb)
        passes = (
            (cuda.lattice_forward, (out,), launch.MAX_FORWARD_WARPS),
            (cuda.lattice_backward, (d_out, d_grids, out), launch.MAX_BACKWARD_WARPS),
        )
        usual, least, best = [], [], []
        for backward, (kernel, tensors, most_warps) in enumerate(passes):
            default = launch.DEFAULT_SHAPES[backward]
            # Shapes that come to the same launch are timed once, under the first one's name.
            shapes: dict[Launch, BlockShape] = {}
            for shape in (default, *map(BlockShape._make, product(_WARPS, _CHUNKS))):
                if shape.warps <= most_warps:
                    shapes.setdefault(problem.launch(shape, bool(backward)), shape)
            times = {
                shape: milliseconds(partial(kernel, planned, grids, rgb, *tensors, None, None))
                for planned, shape in shapes.items()
            }
            best.append(min(times, key=times.__getitem__))
            usual.append(times[default])
            least.append(times[best[-1]])
        cases.append(Calibrated(problem.pixels, grid, *best))
        print(_row(width, height, grid, usual, least, best), flush=True)
    print(f"Stored in {launch.store(cases, device)}")


def _image(width: int, height: int, device: torch.device) -> Tensor:
    """`[1, h, w, 3]`, smooth with a little grain like a photo: noise would use every level."""
    coarse = torch.rand(1, 3, 24, 32, device=device)
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return (smooth + 0.03 * torch.randn_like(smooth)).permute(0, 2, 3, 1).contiguous()


def _graph_milliseconds(call: Callable[[], None]) -> float:
    """The median time of `call` on the device. In a graph, the host's pace does not count."""
    call()  # compiles
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which may collect garbage and empties the allocator at each capture.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(_LAUNCHES):
            call()
        graph.capture_end()
    for _ in range(_REPLAYS):  # a queue of work, so that the device does not wait for the host
        graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / _LAUNCHES


def _row(
    width: int,
    height: int,
    grid: GridShape,
    usual: list[float],
    least: list[float],
    best: list[BlockShape],
) -> str:
    image, nodes = f"{width}×{height}", "×".join(map(str, reversed(grid)))
    times = "".join(f"{' + '.join(f'{ms:.4f}' for ms in pair):>17}" for pair in (usual, least))
    shapes = " + ".join(f"{warps}×{chunks}" for warps, chunks in best)
    return f"{image:>10}{nodes:>9}{times}{shapes:>13}{sum(usual) / sum(least):>7.2f}"
