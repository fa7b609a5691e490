# @package _global_
# gsplat and torch alone. Each further option adds one thing to the one before, so this turns off
# all that a recipe would add unasked.
kernels:
  preset: stock
  launch: eager
  tensor_cores: false
  skip_hidden: false
  morton_order: false

model:
  compact: false
  lazy: false

data:
  photos_on_gpu: false
