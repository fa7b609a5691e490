"""Splats and cameras in a browser, on viser."""
