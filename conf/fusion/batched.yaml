# @package _global_
# Adds the backward pass that sums 8 splats at a time.
defaults:
  - photos

kernels:
  batched_backward: true
