# @package _global_
# Adds L1 + SSIM.
kernels:
  preset: stock
  loss: cuda
