# @package _global_
# Workers read the rays from a file.
data:
  rays:
    source: precomputed
