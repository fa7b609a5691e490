# Does the NeRF wait for its rays, and which sampler learns most from them? conf/loading varies the
# source, the workers and the pinning, which all give the same batches.
profile: true

hydra:
  sweeper:
    params:
      model: nerf
      data.rays.sampler: uniform,balanced,adaptive
      +loading: resident,generated,precomputed,one_worker,unpinned
