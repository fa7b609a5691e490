# @package _global_
# Adds photos that stay on the GPU.
defaults:
  - graph

data:
  photos_on_gpu: true
