"""Runs samples through the model one block at a time, and quantizes each block from what its layers receive."""
