# What does tiling cost, and does `per_tile` match `exact` at equal steps?
hydra:
  sweeper:
    params:
      data.grid: 1,2,3
      tiling: exact,per_tile
