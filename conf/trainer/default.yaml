# The defaults of splatlab.config.schema.TrainerConfig.
