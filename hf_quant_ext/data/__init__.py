"""Calibration data: readers for each form that users have it in, the built-in text, and batches of samples."""
