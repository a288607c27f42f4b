"""compressed-tensors' lists of layers: names, `re:` patterns and class names."""

import re
from typing import Any

from .base import Contents, UnsupportedCheckpoint


class Targets:
    """Exact names come first, then patterns, then class names."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries
        try:
            self.patterns = [(re.compile(key[3:]), value) for key, value in entries.items() if key.startswith("re:")]
        except re.error as error:
            raise UnsupportedCheckpoint(f"the pattern {error.pattern!r}, which is not valid") from error

    def find(self, names: list[str], classes: list[str]) -> Any:
        found = [self.entries[name] for name in names if name in self.entries]
        found += [value for pattern, value in self.patterns if any(pattern.match(name) for name in names)]
        found += [self.entries[name] for name in classes if name in self.entries]
        return found[0] if found else None


def patterns(name: str, contents: Contents) -> list[str]:
    """What still finds a layer in a reader that names the inside of its block otherwise."""
    found = re.fullmatch(r"(?:model\.)?(.*\.\d+\.)(.+)", name) if contents.renamed_in_blocks else None
    return [] if found is None else [rf"re:(.*\.)?{re.escape(found[1])}(.*\.)?{re.escape(found[2])}$"]


def experts_pattern(name: str) -> str:
    """For all experts that are stored like this one. It survives vLLM's renaming of prefixes."""
    return rf"re:.*\.{re.escape(name.split('.')[-3])}\.\d+\.[^.]+$"


def ignored(contents: Contents) -> list[str]:
    """The float layers."""
    outside = [
        names[0] for names in contents.kept if not any(f".{part}." in f".{names[0]}." for part in contents.kept_parts)
    ]
    return [
        *dict.fromkeys(name for names in contents.kept for name in names),
        *(rf"re:(.*\.)?{re.escape(part)}\..*" for part in contents.kept_parts),
        *(pattern for name in outside for pattern in patterns(name, contents)),
    ]
