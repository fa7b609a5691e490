# @package _global_
# Adds projection, its backward pass and Adam.
defaults:
  - none

kernels:
  preset: fused
  raster: gsplat
