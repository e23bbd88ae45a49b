"""Video input and output: clips, live sources and audio."""
