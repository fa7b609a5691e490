"""Splat files. Writers take splats in the training frame and store them in the input's."""

from splatlab.splats.formats.glb import write_glb
from splatlab.splats.formats.ply import write_ply
from splatlab.splats.formats.read import SplatFile, is_splat_file, read_ply, read_splats
from splatlab.splats.formats.sog import write_sog
from splatlab.splats.formats.splat import write_splat
from splatlab.splats.formats.spz import write_spz

__all__ = [
    "SplatFile",
    "is_splat_file",
    "read_ply",
    "read_splats",
    "write_glb",
    "write_ply",
    "write_sog",
    "write_splat",
    "write_spz",
]
