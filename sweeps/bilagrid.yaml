# What does the bilateral grid cost in each variant, and does updating only a step's own grids
# match updating all of them? Without the grid, the other two settings change nothing, so those
# four jobs show the spread between equal runs.
hydra:
  sweeper:
    params:
      model.bilagrid: false,true
      kernels.bilagrid: cuda,torch
      model.grids.update: own,all
