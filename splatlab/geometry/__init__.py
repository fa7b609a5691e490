"""Cameras, rotations and spherical harmonics."""
