"""Benchmarks. Importing this package loads nothing heavy."""
