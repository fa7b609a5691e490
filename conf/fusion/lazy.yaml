# @package _global_
# Adds lazy updates of unseen splats.
defaults:
  - compact

model:
  lazy: true
