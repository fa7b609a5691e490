# @package _global_
# Adds the backward pass that sums on tensor cores.
defaults:
  - photos

kernels:
  tensor_cores: true
