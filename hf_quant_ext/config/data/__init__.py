"""Reads `calibration_data` in each form that users have it."""
