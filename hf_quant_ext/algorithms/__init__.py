"""Tensors in, codes and scales out. Nothing here knows a module or a file."""
