# @package _global_
# Twice the steps of `fast`, at lower rates, and more splats.
defaults:
  - fast
  - _self_

trainer:
  max_steps: 16000

data:
  coarse:
    until: 0.25

model:
  lr:
    log_scales: 0.011
    logit_opacities: 0.04
    sh_rest: 6.0e-4

strategy:
  max_gaussians: 6000000

per_strategy:
  GuidedStrategy:
    max_per_pixel: 0.022
