# @package _global_
# One worker generates all the rays.
data:
  rays:
    source: generated
    workers: 1
