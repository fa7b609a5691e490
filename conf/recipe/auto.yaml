# @package _global_
# Stands for `demo` without data.path. With it, splatlab/config/loader.py names one for each model.
