# Which learning rates suit this scene? Optuna maximises PSNR on a validation split, and never
# sees the test photos.
defaults:
  - override /hydra/sweeper: optuna

data:
  val_every: 8

hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0  # a failed trial is a row in the report
    sampler:
      seed: 0
    params:
      model.lr.means: tag(log, interval(2e-5, 4e-3))
      model.lr.log_scales: tag(log, interval(1e-3, 4e-2))
      model.lr.logit_opacities: tag(log, interval(1e-2, 2e-1))
