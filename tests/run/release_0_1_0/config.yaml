recipe: demo
seed: 0
out: /tmp/run
overwrite: false
resume: null
repeat: null
equal: null
profile: false
viewer: false
viewer_host: 127.0.0.1
viewer_port: null
data:
  path: /tmp/scene
  reconstruction: null
  images: null
  downscale: null
  test_every: 4
  val_every: 0
  alpha: empty
  masks: true
  depths: false
  depth_unit: null
  random_points: 100000
  cache_gib: null
  disk_cache_gib: 50.0
  grid: 2
  batch_size: 1
  memory_budget_gib: null
  coarse:
    start: 1.0
    until: 0.5
  demo:
    views: null
    size: null
    exposure: 0.0
    pose_noise: 0.0
  more_paths: []
  rays:
    source: auto
    sampler: uniform
    batch_size: 2048
    workers: null
    pin_memory: true
    adaptive:
      cells: 32
      uniform_share: 0.3
      rate: 0.3
tiling:
  _target_: splatlab.data.tiling.ExactTiling
model:
  packed: true
  antialiased: false
  sh_degree: 3
  sh_degree_every: 3
  background: random
  ssim_weight: 0.2
  depth_weight: 0.0
  lr:
    means: 0.002
    log_scales: 0.02
    quats: 0.01
    logit_opacities: 0.1
    sh_dc: 0.02
    sh_rest: 0.001
    means_final_fraction: 0.05
  half_sh_moments: false
  visible_only: false
  init_ply: null
  bilagrid: true
  grids:
    width: 3
    height: 3
    levels: 2
    lr: 0.005
    warmup_steps: 2
    final_lr_fraction: 0.1
    tv_weight: 10.0
    update: own
  pose_opt: true
  poses:
    lr: 0.001
    weight_decay: 1.0e-06
    final_lr_fraction: 0.1
  kind: splat
  losses: {}
strategy:
  _target_: splatlab.splats.strategies.default.DefaultStrategy
  max_gaussians: 60
  max_per_pixel: null
  refine_start: 0
  refine_stop: 300
  refine_every: 3
  min_opacity: 0.005
  init_opacity: 0.1
  init_scale: 0.5
  opacity_regularizer: 0.0
  scale_regularizer: 0.0
  absgrad: false
  grow_gradient: null
  paced: false
  split_size: 0.01
  prune_size: 1.0
  reset_opacity: false
  reset_every: 3000
nerf:
  marching: auto
  samples_per_step: 16384
  bounded: null
  box_scale: 1.0
  near: 0.1
  far: 1000.0
  half_precision: null
  mask_weight: 0.0
  render_rays: null
  occupancy:
    resolution: 32
    step: 0.02
    threshold: 0.01
    decay: 0.95
    every: 16
    warmup_steps: 32
    least_transmittance: 0.0001
    cascades: 3
    cone_angle: 0.02
    least_alpha: 0.01
  proposal:
    samples:
    - 32
    finest:
    - 64
    final_samples: 16
    levels: 4
    log2_entries: 14
    every: 4
    warmup_steps: 200
    distortion_weight: 0.002
  adam:
    lr: 0.03
    warmup_steps: 10
    final_lr_fraction: 0.1
    beta2: 0.99
    weight_decay: 2.0e-09
  field:
    levels: 8
    coarsest: 16
    finest: 512
    log2_entries: 15
    width: 32
kernels:
  preset: auto
  step: null
  loss: null
  binning: null
  raster: null
  bilagrid: null
  pose: null
  pose_update: null
  hash_grid: null
  prefer_cuda_raster: false
trainer:
  max_steps: 12
  nominal_steps: null
  accelerator: cpu
  devices: 1
  num_nodes: 1
  share_gpu: false
  val_check_interval: 100
  log_every: 20
  checkpoint_every: 100
  checkpoint_minutes: 5.0
  initial_scores: false
  color_corrected_scores: false
  save: true
logger:
  backend: csv
  mode: auto
  project: null
  entity: null
  name: null
  group: null
  tags: []
  id: 8b11b4c95498
  renders: 4
  ply: false
