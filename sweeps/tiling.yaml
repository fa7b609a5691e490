# What does tiling cost, and does `per_tile` match `exact`, at equal steps and at equal pixels?
# The memory is that of the splats and one tile, with no photos or other tiles beside them.
data:
  photos_on_gpu: false

kernels:
  concurrent_megapixels: 0

hydra:
  sweeper:
    params:
      seed: 0,1
      data.grid: 1,2,3
      tiling: exact,per_tile
      equal: steps,pixels
