# @package _global_
# Adds binning without a wait, and small tiles side by side.
defaults:
  - lazy

kernels:
  launch: queued
