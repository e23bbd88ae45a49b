"""Labelled datasets, and the sample images that calibration and parity run on."""
