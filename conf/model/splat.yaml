# The defaults of splatlab.config.schema.ModelConfig.
