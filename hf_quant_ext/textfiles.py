"""Reads text files as people save them."""

import codecs
import os
from pathlib import Path

from .messages import size

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, with any line ending turned into a newline."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}")
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is {size(path.stat().st_size)}, and the limit is {size(limit)}")
    content = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and content[:400].count(0) > len(content[:400]) / 4:
        encoding = "utf-16-le" if content[1:400:2].count(0) > content[:400:2].count(0) else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")
