"""Train 3D Gaussian splats in tiles. Importing this package loads nothing heavy."""

__version__ = "0.1.0"
