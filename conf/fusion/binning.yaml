# @package _global_
# Adds binning.
kernels:
  preset: stock
  loss: cuda
  binning: cuda
  raster: gsplat
