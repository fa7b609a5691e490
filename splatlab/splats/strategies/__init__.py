"""Densification: where splats are added and removed."""
