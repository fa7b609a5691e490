"""Hydra multiruns: planning their jobs, placing them in folders, and running each."""
