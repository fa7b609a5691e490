# @package _global_
# Stands for `demo` without data.path, and for splatlab.config.loader.SCENE_RECIPE with it.
