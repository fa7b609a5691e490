# @package _global_
# For model=nerf. NerfAcc's Instant NGP examples take 20,000 steps of 2^18 samples. Launching a step
# costs the host as much at any size, so this takes fewer and larger ones.
trainer:
  max_steps: 9000
  nominal_steps: null

data:
  rays:
    batch_size: 131072

nerf:
  samples_per_step: 1048576
