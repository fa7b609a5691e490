_target_: splatlab.splats.strategies.default.DefaultStrategy
