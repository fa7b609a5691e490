_target_: splatlab.data.tiling.PerTileTiling
