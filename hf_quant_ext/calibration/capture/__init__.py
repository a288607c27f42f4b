"""Runs the model and its blocks on the calibration set, and captures what they receive."""
