# @package _global_
# Adds the compact state.
defaults:
  - raster

model:
  compact: true
