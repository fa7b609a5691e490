# @package _global_
# Adds the compact state.
defaults:
  - morton

model:
  compact: true
