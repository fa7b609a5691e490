# @package _global_
# gsplat and torch alone. Each further option adds one thing to the one before, so this turns off
# all that a recipe would add unasked.
kernels:
  preset: stock
  launch: eager
  batched_backward: false

model:
  compact: false
  lazy_sh: false

data:
  photos_on_gpu: false
