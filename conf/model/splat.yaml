# The other defaults are those of splatlab.config.schema.ModelConfig.
kind: splat
