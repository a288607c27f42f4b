"""Quantize any Hugging Face model in one call.

Importing the package teaches transformers our checkpoints. It does not import torch, so the command line starts fast.
"""

import lazy_loader

from .integrations import hooks

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

hooks.install()
