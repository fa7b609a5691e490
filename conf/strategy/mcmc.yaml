_target_: splatlab.splats.strategies.mcmc.MCMCStrategy
