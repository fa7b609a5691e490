"""Gaussian splats: parameters, rendering, the training step, densification and export."""
