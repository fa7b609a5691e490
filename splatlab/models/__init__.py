"""One folder for each model: its config, its build, its LightningModule and its data module."""
