# @package _global_
# The settings of gsplat 1.5.3's example trainer. The rest of them are our defaults.
trainer:
  max_steps: 30000
  nominal_steps: null

per_strategy:
  DefaultStrategy:
    reset_opacity: false  # gsplat means to reset, but its condition never holds
