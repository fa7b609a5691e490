_target_: splatlab.data.tiling.ExactTiling
