# The search of ../optuna.yaml, for `wandb sweep` and `wandb agent`. The agent takes the scene from
# $SCENE, and the runs score a validation split.
project: splatlab
method: bayes
run_cap: 20
metric:
  name: psnr
  goal: maximize
parameters:
  model.lr.means: {distribution: log_uniform_values, min: 2.0e-5, max: 4.0e-3}
  model.lr.log_scales: {distribution: log_uniform_values, min: 1.0e-3, max: 4.0e-2}
  model.lr.logit_opacities: {distribution: log_uniform_values, min: 1.0e-2, max: 2.0e-1}
command:
  - splatlab
  - train
  - data.path=${envvar:SCENE}
  - data.val_every=8
  - ${args_no_hyphens}
