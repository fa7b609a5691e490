# @package _global_
# A short run for the built-in scene.
trainer:
  max_steps: 400
  nominal_steps: 400
  val_check_interval: 100
  log_every: 20
  checkpoint_every: 100
  initial_scores: true

kernels:
  prefer_cuda_raster: true  # gsplat's would need nvcc, and minutes to build

model:
  sh_degree_every: 80
  lr:
    means: 2.0e-3
    log_scales: 2.0e-2
    quats: 1.0e-2
    logit_opacities: 0.1
    sh_dc: 2.0e-2
    sh_rest: 1.0e-3
    means_final_fraction: 0.05
  grids:  # the photos are small, and each is visited only a dozen times
    width: 4
    height: 4
    levels: 2
    lr: 5.0e-3
    warmup_steps: 20
    final_lr_fraction: 0.1
  poses:
    lr: 3.0e-3
    final_lr_fraction: 0.1

strategy:
  max_gaussians: 3000
  refine_start: 60
  refine_stop: 300
  refine_every: 50

data:
  rays:
    batch_size: 2048

nerf:
  samples_per_step: 16384
  field:
    levels: 8
    finest: 512
    log2_entries: 15
    width: 32
  occupancy:
    resolution: 32
    step: 0.02
    cascades: 3
    cone_angle: 0.02
    warmup_steps: 32
  proposal:
    samples: [32]
    finest: [64]
    final_samples: 16
    log2_entries: 14
    warmup_steps: 200
  adam:
    lr: 0.03
    warmup_steps: 10
    final_lr_fraction: 0.1
    beta2: 0.99

per_strategy:
  DefaultStrategy:
    init_scale: 0.5
    prune_size: 1.0
    reset_opacity: false
  MCMCStrategy:
    init_scale: 0.5
    growth: 0.2
    noise_lr: 5.0e3
