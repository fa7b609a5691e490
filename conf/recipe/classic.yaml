# @package _global_
# The default of release 0.1.0, for repeating its results.
trainer:
  max_steps: 20000
  nominal_steps: 20000

data:
  coarse:
    start: 0.5
    until: 0.25

kernels:
  prefer_cuda_raster: true

model:
  sh_degree_every: 500
  lr:
    log_scales: 8.0e-3
    quats: 2.0e-3
    logit_opacities: 0.025
    sh_rest: 4.0e-4
    means_final_fraction: 0.02

strategy:
  max_gaussians: 3000000
  max_per_pixel: 0.05
  refine_start: 300
  refine_stop: 13000

per_strategy:
  DefaultStrategy:
    absgrad: true
    grow_gradient: 2.0e-4
    paced: true
    reset_opacity: false
    split_size: 0.003
    opacity_regularizer: 0.002
  MCMCStrategy:
    growth: 0.04
