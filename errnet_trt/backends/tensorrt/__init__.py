"""TensorRT: the library, its builder and its runner."""
