"""Image decoding, preprocessing, rendering and encoding."""
