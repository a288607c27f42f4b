"""The patterns of `modules_to_not_convert` and `overrides`."""

import fnmatch
import functools
import re
from collections.abc import Iterable


def check(pattern: object, argument: str) -> str:
    if not isinstance(pattern, str) or not pattern.strip():
        raise ValueError(f"{argument} holds {pattern!r}; each entry must be a name or a pattern")
    pattern = pattern.strip()
    try:
        if not is_plain(pattern):
            _compiled(pattern)
    except re.error as error:
        raise ValueError(f"{argument} holds {pattern!r}, which is not a valid regular expression: {error}") from None
    return pattern


def is_plain(pattern: str) -> bool:
    """Whether it is a name, and no glob or regular expression."""
    return not pattern.startswith("re:") and not any(mark in pattern for mark in "*?[")


def segments(pattern: str) -> str:
    return pattern.strip(".").removesuffix(".weight")


def runs(name: str) -> list[str]:
    """Every run of whole segments in a name, which are the plain patterns that match it."""
    parts = name.split(".")
    return [".".join(parts[start:end]) for start in range(len(parts)) for end in range(start + 1, len(parts) + 1)]


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    if pattern.startswith("re:"):
        return re.compile(pattern[3:])
    # Between dots, a name or a glob can only match whole segments.
    return re.compile(fnmatch.translate(f"*.{segments(pattern)}.*"))


def matches(pattern: str, names: Iterable[str], classes: Iterable[str]) -> bool:
    """Whether `pattern` picks a layer with these spellings of its name, inside modules of these classes."""
    compiled = _compiled(pattern)
    if pattern.startswith("re:"):
        return any(compiled.search(name) for name in names)
    return pattern in classes or any(compiled.match(f".{name}.") for name in names)
