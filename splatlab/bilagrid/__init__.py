"""A bilateral grid that stands in for fused-bilagrid and Nerfstudio's `lib_bilagrid`."""

from splatlab.bilagrid.color import color_correct
from splatlab.bilagrid.grid import BilateralGrid, slice, total_variation_loss

__all__ = ["BilateralGrid", "color_correct", "slice", "total_variation_loss"]
