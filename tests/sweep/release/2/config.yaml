recipe: fast
seed: 1
out: sweep/2
overwrite: false
resume: null
repeat: null
equal: null
profile: false
viewer: false
viewer_host: 127.0.0.1
viewer_port: null
data:
  path: null
  reconstruction: null
  images: null
  downscale: null
  test_every: 8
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
    start: 0.5
    until: 0.25
  demo:
    views: 4
    size: 32
    exposure: 0.0
    pose_noise: 0.0
  more_paths: []
  rays:
    source: auto
    sampler: uniform
    batch_size: 65536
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
  sh_degree: 0
  sh_degree_every: 500
  background: auto
  ssim_weight: 0.2
  depth_weight: 0.0
  lr:
    means: 0.00016
    log_scales: 0.008
    quats: 0.002
    logit_opacities: 0.025
    sh_dc: 0.0025
    sh_rest: 0.0004
    means_final_fraction: 0.02
  half_sh_moments: false
  visible_only: false
  init_ply: null
  bilagrid: false
  grids:
    width: 16
    height: 16
    levels: 8
    lr: 0.002
    warmup_steps: 1000
    final_lr_fraction: 0.01
    tv_weight: 10.0
    update: own
  pose_opt: false
  poses:
    lr: 1.0e-05
    weight_decay: 1.0e-06
    final_lr_fraction: 0.01
  kind: splat
  losses: {}
strategy:
  _target_: splatlab.splats.strategies.default.DefaultStrategy
  max_gaussians: 20
  max_per_pixel: 0.05
  refine_start: 300
  refine_stop: 13000
  refine_every: 100
  min_opacity: 0.005
  init_opacity: 0.1
  init_scale: 1.0
  opacity_regularizer: 0.002
  scale_regularizer: 0.0
  absgrad: true
  grow_gradient: 0.0002
  paced: true
  split_size: 0.003
  prune_size: 0.1
  reset_opacity: false
  reset_every: 3000
nerf:
  marching: auto
  samples_per_step: 262144
  bounded: null
  box_scale: 1.0
  near: 0.1
  far: 1000.0
  half_precision: null
  mask_weight: 0.0
  render_rays: null
  occupancy:
    resolution: 128
    step: 0.0033333333333333335
    threshold: 0.01
    decay: 0.95
    every: 16
    warmup_steps: 256
    least_transmittance: 0.0001
    cascades: 5
    cone_angle: 0.004
    least_alpha: 0.01
  proposal:
    samples:
    - 256
    - 96
    finest:
    - 128
    - 256
    final_samples: 48
    levels: 4
    log2_entries: 17
    every: 4
    warmup_steps: 1000
    distortion_weight: 0.002
  adam:
    lr: 0.01
    warmup_steps: 100
    final_lr_fraction: 0.01
    beta2: 0.999
    weight_decay: 2.0e-09
  field:
    levels: 16
    coarsest: 16
    finest: 4096
    log2_entries: 19
    width: 64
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
  prefer_cuda_raster: true
trainer:
  max_steps: 4
  nominal_steps: 20000
  accelerator: auto
  devices: 1
  num_nodes: 1
  share_gpu: false
  val_check_interval: 5000
  log_every: 100
  checkpoint_every: 0
  checkpoint_minutes: 5.0
  initial_scores: false
  color_corrected_scores: false
  save: true
logger:
  backend: csv
  mode: auto
  project: null
  entity: null
  name: seed=1 data.grid=2 tiling=exact equal=steps
  group: sweep
  tags: []
  id: 44474b8f4316
  renders: 4
  ply: false
