# @package _global_
# Workers generate the rays.
data:
  rays:
    source: generated
