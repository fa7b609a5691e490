# @package _global_
# Adds L1 + SSIM.
defaults:
  - none

kernels:
  loss: cuda
