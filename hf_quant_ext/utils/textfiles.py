"""Reads text files as people save them."""

import bz2
import gzip
import json
import lzma
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .messages import size

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class NotText(ValueError):
    pass


def decode(content: bytes, path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32. An older code page could only be guessed, and a wrong guess would go unnoticed."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise NotText(f"{path} is not UTF-8 or UTF-16 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise NotText(f"{path} holds NUL bytes, so it is not a text file")
    return text


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """The file may be compressed, and `limit` counts the bytes inside. Every line ending becomes a newline."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}")
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is {size(path.stat().st_size)}, and the limit is {size(limit)}")
    with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            content = file.read(limit + 1)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if len(content) > limit:
        raise ValueError(f"{path} is too large once it is decompressed: the limit is {size(limit)}")
    return decode(content, path).replace("\r\n", "\n").replace("\r", "\n")
