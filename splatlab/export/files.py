"""Each export format's place in its folder. Apart, so that `--help` need not load torch."""

EXPORTED = {name: f"splats.{name}" for name in ("ply", "splat", "spz")} | {"colmap": "sparse/0"}
