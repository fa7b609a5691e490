# @package _global_
# Adds the CUDA graph.
defaults:
  - queued

kernels:
  launch: graph
