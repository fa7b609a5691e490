"""Splat files. Writers take splats in the training frame and store them in the input's."""

from splatlab.splats.formats.ply import read_ply, write_ply
from splatlab.splats.formats.splat import write_splat
from splatlab.splats.formats.spz import write_spz

__all__ = ["read_ply", "write_ply", "write_splat", "write_spz"]
