"""Inference servers: `http/`, and the models for Triton Inference Server that a repository's `model.py` imports."""
