# @package _global_
# Adds the backward pass that leaves out hidden splats.
defaults:
  - tensor_cores

kernels:
  skip_hidden: true
