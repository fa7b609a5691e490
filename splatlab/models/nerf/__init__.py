"""Training radiance fields: the model, its LightningModule, and the rays that feed it."""
