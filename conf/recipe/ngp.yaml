# @package _global_
# For model=nerf: the length of NerfAcc's Instant NGP examples. Their other settings are our defaults.
trainer:
  max_steps: 20000
  nominal_steps: null
  val_check_interval: 10000
