# What does each of our kernels gain? conf/fusion turns them on in turn.
hydra:
  sweeper:
    params:
      seed: 0,1
      +fusion: none,loss,binning,step,raster,morton,compact,lazy,queued,graph,photos,tensor_cores,skip_hidden
