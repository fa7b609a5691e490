# @package _global_
# gsplat and torch alone. Each further option adds one of our kernels to the one before.
kernels:
  preset: stock
