"""The drop-in module, which turns the peers' many argument forms into the ops' one."""

import math
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from splatlab.ops.bilagrid import library, reference
from splatlab.ops.bilagrid.library import BilagridError


class BilateralGrid(nn.Module):
    """`num` grids of 3×4 affine colour maps, `[num, 12, grid_W, grid_Y, grid_X]`, at identity."""

    def __init__(self, num: int, grid_X: int = 16, grid_Y: int = 16, grid_W: int = 8) -> None:
        super().__init__()
        if min(num, grid_X, grid_Y, grid_W) < 1:
            raise BilagridError(
                f"There must be at least one grid of at least one node, not {num} of "
                f"{grid_X}×{grid_Y}×{grid_W}."
            )
        self.grid_width, self.grid_height, self.grid_guidance = grid_X, grid_Y, grid_W
        self.grids = nn.Parameter(reference.identity_grids(num, grid_W, grid_Y, grid_X))
        self.rgb2gray_weight: Tensor
        self.register_buffer("rgb2gray_weight", torch.tensor([[0.299, 0.587, 0.114]]))

    def rgb2gray(self, rgb: Tensor) -> Tensor:
        """The guidance `[..., 1]` of colours `[..., 3]`, from -1 for black to 1 for white."""
        return 2 * rgb @ self.rgb2gray_weight.T - 1

    def tv_loss(self) -> Tensor:
        return total_variation_loss(self.grids)

    def forward(
        self,
        grid_xy: Tensor | None,
        rgb: Tensor,
        idx: Tensor | int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """The corrected colours of `slice`. With no `idx`, batch entry i takes grid i."""
        if idx is None:
            idx = torch.arange(len(self.grids), device=rgb.device)
        return slice(self, grid_xy, rgb, idx, *args, **kwargs)["rgb"]

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        # Nerfstudio saves this constant, and fused-bilagrid does not.
        state_dict.setdefault(prefix + "rgb2gray_weight", self.rgb2gray_weight)
        super()._load_from_state_dict(state_dict, prefix, *args)


def total_variation_loss(x: Tensor) -> Tensor:
    """Over each grid axis of `[N, 12, L, H, W]` the mean squared step to a neighbour, added."""
    if x.dim() < 3:
        raise BilagridError(f"Grids must be [N, C, ...], not {list(x.shape)}.")
    return library.total_variation(_two_nodes_an_axis(_cast(x, _working_dtype(x))))


def bilateral_grid_tv_loss(model: Any, config: Any) -> Tensor | float:
    """The total variation of all `model.bil_grids`, times `config.bilgrid_tv_loss_mult`."""
    losses = (total_variation_loss(module.grids) for module in model.bil_grids)
    return config.bilgrid_tv_loss_mult * sum(losses)


def color_affine_transform(affine_mats: Tensor, rgb: Tensor) -> Tensor:
    """Colours `[..., 3]` under the maps `[..., 3, 4]`."""
    return (affine_mats[..., :3] * rgb[..., None, :]).sum(-1) + affine_mats[..., 3]


def fused_bilagrid_sample(
    bilagrid: Tensor,
    coords: Tensor | None,
    rgb: Tensor,
    compute_coords_grad: bool = False,
    actual_height: int | None = None,
    actual_width: int | None = None,
    patch_offsets: Tensor | None = None,
) -> Tensor:
    """`slice` on a tensor: grid i of `[N, 12, L, H, W]` corrects entry i of `[N, m, h, w, 3]`."""
    index = torch.arange(len(bilagrid), device=bilagrid.device)
    return _slice(bilagrid, coords, rgb, index, actual_height, actual_width, patch_offsets)["rgb"]


def slice(
    bil_grids: BilateralGrid,
    xy: Tensor | None,
    rgb: Tensor,
    grid_idx: Tensor | int,
    compute_coords_grad: bool = False,
    actual_height: int | None = None,
    actual_width: int | None = None,
    patch_offsets: Tensor | None = None,
) -> dict[str, Tensor]:
    """Correct `rgb` `[..., 3]`: rays `[n, 3]`, an image `[h, w, 3]` or images `[B, h, w, 3]`.

    `xy` `[..., 2]` is in [0, 1]. None means `linspace(0, 1)` over each image, and is the fast path.
    `grid_idx` is one index, or `[..., 1]` over leading axes of `rgb`, down to one for each ray.
    With the last three arguments, images are patches of a larger photo at the (x, y) pixels
    `patch_offsets` `[B, 2]`, and `xy` is unused. `compute_coords_grad` has no effect, as `xy` gets
    its gradient whenever it requires one.

    Returns "rgb" `[..., 3]` and, computed only when read, "rgb_affine_mats" `[..., 3, 4]`.
    """
    return _slice(bil_grids.grids, xy, rgb, grid_idx, actual_height, actual_width, patch_offsets)


def _slice(
    grids: Tensor,
    xy: Tensor | None,
    rgb: Tensor,
    grid_idx: Tensor | int,
    actual_height: int | None,
    actual_width: int | None,
    patch_offsets: Tensor | None,
) -> dict[str, Tensor]:
    shape = tuple(rgb.shape)
    if not 2 <= len(shape) <= 5 or shape[-1] != 3 or not rgb.is_floating_point():
        raise BilagridError(f"rgb must be floats of shape [..., 3], not {rgb.dtype} {list(shape)}.")
    for name, tensor in (("rgb", rgb), ("xy", xy)):
        if tensor is not None and tensor.device != grids.device:
            raise BilagridError(f"{name} is on {tensor.device}, but the grids on {grids.device}.")
    pixels = shape[:-1]
    height, width = (1, *pixels)[-2:]
    images = (math.prod(pixels[:-2]), height, width)
    dtype = _working_dtype(grids, rgb)
    grids, rgb = _two_nodes_an_axis(_cast(grids, dtype)), _reshape(_cast(rgb, dtype), (*images, 3))
    index = _index(grid_idx, grids, pixels, images)

    offsets = None
    if patch_offsets is not None and actual_height is not None and actual_width is not None:
        if patch_offsets.shape[-1:] != (2,) or patch_offsets.numel() != 2 * images[0]:
            raise BilagridError(
                f"patch_offsets must hold (x, y) for each of {images[0]} images, not be "
                f"{list(patch_offsets.shape)}."
            )
        offsets = _integers(patch_offsets, "patch_offsets", grids.device).reshape(images[0], 2)
        xy, height, width = None, actual_height, actual_width
    elif patch_offsets is not None:
        raise BilagridError("patch_offsets needs both actual_height and actual_width.")
    if xy is not None:
        if xy.shape[-1:] != (2,) or not _stretches(xy.shape[-2::-1], pixels[::-1]):
            raise BilagridError(f"xy {list(xy.shape)} does not fit rgb {list(shape)}.")
        xy = _reshape(_cast(xy, dtype).expand(*pixels, 2), (*images, 2))

    def affine_maps() -> Tensor:
        at = reference.lattice(rgb, reference.Window(width, height), offsets) if xy is None else xy
        return reference.affine_maps(grids, rgb, index, at).reshape(*pixels, 3, 4)

    corrected = _reshape(library.slice_grids(grids, rgb, index, xy, offsets, width, height), shape)
    if torch.compiler.is_compiling():  # which drops the maps if nothing reads them
        return {"rgb": corrected, "rgb_affine_mats": affine_maps()}
    return _Sliced(corrected, affine_maps)


_dict: Any = dict  # mypy cannot reconcile dict's signatures with MutableMapping's


class _Sliced(MutableMapping[str, Tensor], _dict):
    """A real dict, as the peers return, that computes the maps only when they are read.

    `MutableMapping` comes first, so that `get`, `items`, `pop` and the rest use `__getitem__`.
    """

    def __init__(self, rgb: Tensor, affine_maps: Callable[[], Tensor]) -> None:
        _dict.__init__(self, rgb=rgb, rgb_affine_mats=affine_maps)
        self._affine_maps = affine_maps

    def __getitem__(self, key: str) -> Tensor:
        if _dict.__getitem__(self, key) is self._affine_maps:
            self[key] = self._affine_maps()
        return _dict.__getitem__(self, key)

    def __iter__(self) -> Iterator[str]:
        return _dict.__iter__(self)  # once this is overridden, `dict(x)` and `**x` use it too

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)

    __setitem__, __delitem__ = _dict.__setitem__, _dict.__delitem__
    __len__, __contains__ = _dict.__len__, _dict.__contains__


def _two_nodes_an_axis(grids: Tensor) -> Tensor:
    """The ops interpolate between two nodes, so an axis of one node has it twice."""
    if 1 not in grids.shape[2:]:
        return grids
    return grids.expand(-1, -1, *(2 if size == 1 else size for size in grids.shape[2:]))


def _index(
    grid_idx: Tensor | int, grids: Tensor, pixels: tuple[int, ...], images: tuple[int, int, int]
) -> Tensor:
    """int64 on the grids' device: `[B]` if its shape shows one for each image, or `[B, h, w]`."""
    index = grid_idx if isinstance(grid_idx, Tensor) else torch.tensor(grid_idx)
    if index.is_cpu and not grids.is_cpu and not torch.compiler.is_compiling():
        library.check_index(index, grids.shape[0])
    index = _integers(index, "grid_idx", grids.device)
    if index.numel() == 1:
        index = _reshape(index, (1,))
        return index if images[0] == 1 else index.expand(images[0])

    axes, given = len(pixels), tuple(index.shape)
    sizes = (given + (1,) * axes)[:axes]
    if math.prod(given[axes:]) != 1 or not _stretches(sizes, pixels):
        raise BilagridError(f"grid_idx {list(given)} does not fit rgb {[*pixels, 3]}.")
    index = index.reshape(sizes).expand(pixels).reshape(images)
    # Looking at the values would synchronise, but the strides show an index that was expanded.
    constant = all(images[axis] == 1 or index.stride(axis) == 0 for axis in (1, 2))
    return index[:, 0, 0] if constant and index.numel() else index


def _integers(tensor: Tensor, name: str, device: torch.device) -> Tensor:
    if tensor.dtype == torch.long and tensor.device == device:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise BilagridError(f"{name} must be integers, not {tensor.dtype}.")
    return tensor.to(device, torch.long, non_blocking=tensor.is_cpu)


def _stretches(sizes: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(sizes, target, strict=False)
    return len(sizes) <= len(target) and all(size == 1 or size == full for size, full in pairs)


def _working_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in [t.dtype for t in tensors] else torch.float32


# These two skip the call when they can: on a GPU it takes about as long as the kernel.
def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _reshape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)
