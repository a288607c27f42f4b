"""Decoding on a CPU: each block's step for one token is recorded once, and then repeated in C.

The recording follows torch's operations, so it knows no architecture. Whatever it cannot repeat runs as it was written.
"""

from .blocks import install, notes, remove

__all__ = ["install", "notes", "remove"]
