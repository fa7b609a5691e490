"""Whole runs: training from a config, and what is done with the result."""
