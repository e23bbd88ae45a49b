"""Structured pruning: remove channels from a trained network, then distil from the original."""
