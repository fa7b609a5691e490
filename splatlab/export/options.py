"""What to export. Apart from the rest, so that `--help` need not load torch."""

from dataclasses import dataclass

EXPORTED = {name: f"splats.{name}" for name in ("ply", "splat", "spz", "sog", "glb", "html")}
EXPORTED["colmap"] = "sparse/0"
DEFAULT_FORMATS = ("ply", "splat", "spz", "colmap")
AUTO = "auto"


@dataclass(frozen=True)
class ExportOptions:
    upright: bool = False
    up: tuple[float, ...] | None = None  # of unit length, in the input's coordinates
    scale: float | str = 1.0  # a factor, or "PHOTO,PHOTO,DISTANCE"
    crop: tuple[float, ...] | str | None = None  # AUTO, or two corners in the export's coordinates
    clean: bool = False
    sh_degree: int | None = None
    psnr: bool | None = None  # by default, unless it would be slow
    overwrite: bool = False
