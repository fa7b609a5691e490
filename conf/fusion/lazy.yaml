# @package _global_
# Adds lazy updates of the higher SH.
defaults:
  - compact

model:
  lazy_sh: true
