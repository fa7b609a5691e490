# @package _global_
# A first look, in seconds.
defaults:
  - fast
  - _self_

trainer:
  max_steps: 2000

data:
  coarse:
    until: 0.8

model:
  lr:
    log_scales: 0.02
    sh_rest: 1.0e-3

strategy:
  max_gaussians: 500000
