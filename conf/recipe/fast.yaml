# @package _global_
# The default for a capture. It was tuned on the validation splits of six scenes together.
defaults:
  - override /strategy: guided

trainer:
  max_steps: 8000
  nominal_steps: 8000

data:
  photos_on_gpu: null  # on where it applies, as are the nulls below
  coarse:
    start: 0.5
    megapixels: 0.8
    until: 0.4

kernels:
  prefer_cuda_raster: true
  launch: graph
  tensor_cores: null
  skip_hidden: null

model:
  compact: null
  lazy: null
  seeds:
    stereo: true
    backdrop: true
  exposure: true
  vignetting: true
  background_noise: 0.5
  clearance: 0.5
  max_angular_size: 0.45
  ssim_weight: 0.28
  sh_degree_every: 480
  lr:
    means: 1.2e-4
    means_per_size: 100
    means_final_fraction: 0.1
    means_final_pixels: 0.015
    log_scales: 0.015
    quats: 2.5e-3
    logit_opacities: 0.05
    sh_dc: 4.0e-3
    sh_rest: 8.0e-4
    cooldown: 0.2
  grids:  # only what exposure and vignetting leave
    lr: 2.0e-4
    tv_weight: 200
  poses:
    image_lr: 7.0e-4
    final_lr_fraction: 0.05

strategy:
  max_gaussians: 3000000
  refine_stop: 5200

per_strategy:
  Strategy:
    max_per_pixel: 0.05
    refine_start: 120
    refine_every: 40
  GuidedStrategy:
    max_per_pixel: 0.014
    refine_start: 320
    refine_every: 100
    init_scale: 1.1
    opacity_regularizer: 0.01
    regularized_photos: 30
  DefaultStrategy:
    absgrad: true
    grow_gradient: 2.0e-4
    paced: true
    reset_opacity: false
    split_size: 0.003
    opacity_regularizer: 0.002
  MCMCStrategy:
    growth: 0.04
