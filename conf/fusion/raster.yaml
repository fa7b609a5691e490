# @package _global_
# Adds blending.
kernels:
  preset: fused
  raster: cuda
