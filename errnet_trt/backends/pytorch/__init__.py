"""PyTorch, which runs checkpoints."""
