# @package _global_
# Adds keeping the splats in Morton order, which only strategy=guided does.
defaults:
  - raster

kernels:
  morton_order: true
