# @package _global_
# Adds blending.
defaults:
  - step

kernels:
  raster: cuda
