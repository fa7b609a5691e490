# What does tiling cost, and does `per_tile` match `exact`, at equal steps and at equal pixels?
hydra:
  sweeper:
    params:
      seed: 0,1
      data.grid: 1,2,3
      tiling: exact,per_tile
      equal: steps,pixels
