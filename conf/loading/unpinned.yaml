# @package _global_
# Generated rays are copied from pageable memory.
data:
  rays:
    source: generated
    pin_memory: false
