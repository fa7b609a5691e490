# @package _global_
# Which of these suits depends on data.path and the model, so Hydra composes each under `automatic`.
# splatlab/config/layers.py then puts one beneath all other settings. Where one of them includes
# another file, it must do so as `NAME@_here_`.
defaults:
  - /strategy@automatic.demo.strategy: null
  - /strategy@automatic.fast.strategy: null
  - demo@automatic.demo
  - fast@automatic.fast
  - ngp@automatic.ngp
