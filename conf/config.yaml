# Keys, types and defaults come from the dataclasses of splatlab/config/schema.py.
# `splatlab train --cfg` prints them all.
defaults:
  - _self_
  - data: default
  - tiling: exact
  - model: splat
  - strategy: null  # the recipe's choice, or else `default`
  - kernels: auto
  - trainer: default
  - logger: wandb
  - recipe: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# A run makes its own folder, once it is sure to start.
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
