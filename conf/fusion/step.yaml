# @package _global_
# Adds projection, its backward pass and Adam.
kernels:
  preset: fused
  raster: gsplat
