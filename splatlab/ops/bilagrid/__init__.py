"""Bilateral-grid ops. `reference` defines, `cuda` launches and `library` differentiates them."""
