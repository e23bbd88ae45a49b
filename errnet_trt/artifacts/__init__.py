"""Build artifacts: their metadata, and their integrity and staleness checks."""
