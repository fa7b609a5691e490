# Which densification gives more for its time and memory? For equal terms, give them one
# strategy.max_gaussians.
data:
  photos_on_gpu: false  # they would swamp the memory column

hydra:
  sweeper:
    params:
      seed: 0,1
      strategy: default,mcmc,guided
