"""Replay in C: each block by itself, and where the model allows it all of them in one call."""
