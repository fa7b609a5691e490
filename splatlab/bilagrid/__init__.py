"""A bilateral grid that stands in for fused-bilagrid and Nerfstudio's `lib_bilagrid`."""

from splatlab.bilagrid.color import color_correct
from splatlab.bilagrid.grid import (
    BilateralGrid,
    bilateral_grid_tv_loss,
    color_affine_transform,
    fused_bilagrid_sample,
    slice,
    total_variation_loss,
)

__all__ = [
    "BilateralGrid",
    "bilateral_grid_tv_loss",
    "color_affine_transform",
    "color_correct",
    "fused_bilagrid_sample",
    "slice",
    "total_variation_loss",
]
