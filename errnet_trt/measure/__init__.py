"""Comparison with a reference, metrics, timing, the environment and charts."""
