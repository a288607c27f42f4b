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
        _compiled(pattern)
    except re.error as error:
        raise ValueError(f"{argument} holds {pattern!r}, which is not a valid regular expression: {error}") from None
    return pattern


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    if pattern.startswith("re:"):
        return re.compile(pattern[3:])
    # Between dots, a name or a glob can only match whole segments.
    return re.compile(fnmatch.translate(f"*.{pattern.strip('.').removesuffix('.weight')}.*"))


def matches(pattern: str, names: Iterable[str], classes: Iterable[str]) -> bool:
    """Whether `pattern` picks a layer with these spellings of its name, inside modules of these classes."""
    compiled = _compiled(pattern)
    if pattern.startswith("re:"):
        return any(compiled.search(name) for name in names)
    return pattern in classes or any(compiled.match(f".{name}.") for name in names)
