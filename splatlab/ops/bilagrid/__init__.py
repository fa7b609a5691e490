"""Bilateral-grid ops. `twins` defines them, `cuda` launches them, `library` differentiates them."""
