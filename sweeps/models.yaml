# How do splats and a NeRF compare on one scene? Each takes its own recipe, unless one is named.
hydra:
  sweeper:
    params:
      seed: 0,1
      model: splat,nerf
