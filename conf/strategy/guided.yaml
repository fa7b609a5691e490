_target_: splatlab.splats.strategies.guided.GuidedStrategy
