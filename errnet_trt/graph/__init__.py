"""An immutable ONNX graph, its export from PyTorch, and exact rewrites of it."""
