"""Comparison benchmarks. Performance targets belong here, never in tests."""
