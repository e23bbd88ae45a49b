"""The reference network in PyTorch, and its weights."""
