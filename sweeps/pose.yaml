# What does pose refinement cost on the stock step, with each camera-position gradient?
kernels:
  step: stock

hydra:
  sweeper:
    params:
      seed: 0,1
      model.packed: true,false
      model.pose_opt: false,true
      kernels.pose: broadcast,indexed,cuda
