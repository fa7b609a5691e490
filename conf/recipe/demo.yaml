# @package _global_
# A short run for the built-in scene.
trainer:
  max_steps: 600
  nominal_steps: 600
  val_check_interval: 200
  log_every: 20
  checkpoint_every: 100
  initial_scores: true

model:
  sh_degree_every: 100
  lr:
    means: 1.0e-3
    log_scales: 1.0e-2
    sh_dc: 1.0e-2
    sh_rest: 1.0e-3
  grids:
    warmup_steps: 20

strategy:
  max_gaussians: 6000
  refine_start: 50
  refine_stop: 450
  refine_every: 50

per_strategy:
  DefaultStrategy:
    reset_opacity: false
  MCMCStrategy:
    growth: 0.2
