# What does the bilateral grid gain, and cost in each variant? Does updating only a step's own
# grids match updating all of them?
trainer:
  color_corrected_scores: true

kernels:
  launch: eager  # only some of the variants can be recorded as a graph

data:
  photos_on_gpu: false  # they would swamp the memory column

hydra:
  sweeper:
    params:
      seed: 0,1
      model.bilagrid: false,true
      kernels.bilagrid: torch,cuda
      model.grids.update: own,all
