# @package _global_
# Adds binning.
defaults:
  - loss

kernels:
  binning: cuda
  raster: gsplat
