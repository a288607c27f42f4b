"""Whole jobs on models and folders. The command line is a thin layer over these."""
