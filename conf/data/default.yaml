# The defaults of splatlab.config.schema.DataConfig.
