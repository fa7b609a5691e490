# @package _global_
# Rays are generated on the training device.
data:
  rays:
    source: resident
