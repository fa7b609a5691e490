"""Training splats: the model, its LightningModule, and the tiles that feed it."""
