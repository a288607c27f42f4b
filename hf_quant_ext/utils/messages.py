"""Wording that errors, warnings and reports share."""

import contextlib
import difflib
import re
import warnings
from collections.abc import Iterable, Iterator

from rich import filesize


def warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=3)


def printable(text: object) -> str:
    """With control characters spelled out, so that a name from a file cannot command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda c: ascii(c[0])[1:-1], str(text))


def family(name: str) -> str:
    """`layers.3.mlp` to `layers.*.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def format_names(names: Iterable[str], most: int = 6) -> str:
    """Layer names, with those that differ only in an index said once."""
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(family(name), []).append(name)
    parts = [", ".join(same) if len(same) < 3 else f"{key} ({len(same)} layers)" for key, same in families.items()]
    return ", ".join(parts[:most]) + (f" and {len(parts) - most} more" if len(parts) > most else "")


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(word, sorted(set(known)), 3, cutoff)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def size(count: float) -> str:
    return filesize.decimal(round(count), precision=2 if count >= 1e9 else 1)


def parse_size(name: str, value: object) -> int:
    """Bytes, from a number of them or from a text such as "4.5GB" or "900 MiB"."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if found is None or (count := float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")) < 1:
        raise ValueError(f'{name} must be a size such as "4.5GB", or a number of bytes, not {value!r}')
    return round(count)


@contextlib.contextmanager
def with_layer_name(name: str) -> Iterator[None]:
    """Algorithms know no layer, so this adds its name to what they raise."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot quantize {name}: {error}") from None


def cause(error: BaseException) -> str:
    """Its kind and its first line."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
