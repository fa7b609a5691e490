"""Slicing a grid at one tile of a training step, with the savings that training allows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from splatlab.errors import SplatlabError
from splatlab.ops.bilagrid import cuda
from splatlab.ops.bilagrid.reference import Window
from splatlab.ops.camera_response import Inputs


class Grid(NamedTuple):
    """One among `values [P, 12, L, H, W]`, whose gradient is one among `gradients`."""

    values: Tensor
    gradients: Tensor
    indices: Tensor | None = None  # [2] int64: in each of those. None means the first of each.


def slice_tile(
    grid: Grid,
    rgb: Tensor,  # [h, w, 3]
    window: Window,
    response: Inputs | None = None,  # exposure and vignetting, to apply first in the same pass
    tensor_cores: bool = False,  # they sum the grid's gradient from float16 terms
    in_place: bool = False,  # the pullback overwrites its argument
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The corrected colours, and a pullback that also adds to the grid's gradient and the sums.

    The lattice kernels must take the grid and the window: see `launch.plan`.
    """
    rgb = rgb.contiguous()
    launches = cuda.lattice_launches(grid.values, rgb[None], None, None, None, window)
    if launches is None:
        raise ValueError(f"the lattice kernels cannot take grids of {list(grid.values.shape)}")
    forward, backward = launches
    index, d_index = (None, None) if grid.indices is None else grid.indices.split(1)
    corrected = torch.empty_like(rgb)
    cuda.lattice_forward(forward, grid.values, rgb, corrected, index, None, response=response)

    def pullback(grad: Tensor) -> Tensor:
        grad = checked_gradient(grad, rgb)
        d_rgb = grad if in_place else torch.empty_like(rgb)
        tensors = (grid.values, rgb, grad, grid.gradients, d_rgb, index, None)
        cuda.lattice_backward(
            backward,
            *tensors,
            d_index=d_index,
            response=response,
            tensor_cores=tensor_cores,
        )
        return d_rgb

    return corrected, pullback


def checked_gradient(grad: Tensor, rgb: Tensor) -> Tensor:
    """`grad`, as a kernel may read it beside `rgb`."""
    if grad.shape != rgb.shape:
        raise SplatlabError(f"A gradient {grad.shape} does not fit colours {rgb.shape}.")
    return grad.contiguous()
