"""Edits a model card's YAML in place. Loading and dumping it would turn `no` into `false`, and drop its comments."""

import re
from typing import Any

import yaml

_BLOCK = re.compile(r"\s*---[ \t]*\n(?P<yaml>.*?)^---[ \t]*(\n|\Z)", re.DOTALL | re.MULTILINE)


def split_card(text: str) -> tuple[str, str]:
    """Its YAML and its Markdown."""
    found = _BLOCK.match(text)
    return ("", text) if found is None else (found["yaml"], text[found.end() :])


def _spelled(value: str) -> str:
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=1 << 30).strip()[1:-1]


class FrontMatter:
    def __init__(self, text: str) -> None:
        """Raises ValueError or a YAMLError if it is not a mapping that can be edited."""
        self.text = text
        self._nodes()

    def _nodes(self) -> dict[str, Any]:
        root = yaml.compose(self.text, yaml.BaseLoader)
        if root is not None and (not isinstance(root, yaml.MappingNode) or root.flow_style):
            raise ValueError("its metadata is not a list of keys and values")
        return {str(key.value): value for key, value in (root.value if root else ())}

    def __contains__(self, key: str) -> bool:
        return key in self._nodes()

    def strings(self, key: str) -> list[str]:
        """One value or a list of them, as they are written."""
        return [item.value for item in self._items(key) if isinstance(item, yaml.ScalarNode)]

    def _items(self, key: str) -> list[Any]:
        node = self._nodes().get(key)
        if isinstance(node, yaml.SequenceNode):
            return node.value
        return [] if node is None or node.value in ("", "null", "~") else [node]

    def _replace(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]

    def _indent(self) -> str:
        root = yaml.compose(self.text, yaml.BaseLoader)
        return " " * (root.start_mark.column if root else 0)

    def set(self, key: str, value: str) -> None:
        if (node := self._nodes().get(key)) is None:
            self.text += f"{self._indent()}{key}: {_spelled(value)}\n"
        elif isinstance(node, yaml.ScalarNode):
            self._replace(
                node.start_mark.index, node.end_mark.index, _spelled(value) if node.value else f" {_spelled(value)}"
            )

    def edit_list(self, key: str, removed: list[str], added: list[str]) -> None:
        node, items = self._nodes().get(key), self._items(key)
        kept = [item for item in items if item.value not in removed]
        new = [_spelled(value) for value in dict.fromkeys(added) if value not in [item.value for item in kept]]
        if node is None:
            indent = self._indent()
            self.text += f"{indent}{key}:\n" + "".join(f"{indent}- {value}\n" for value in new)
        elif isinstance(node, yaml.SequenceNode) and not node.flow_style:  # an item to a line
            dash = " " * node.start_mark.column + "- "
            end = self.text.index("\n", items[-1].end_mark.index - 1) + 1
            self._replace(end, end, "".join(f"{dash}{value}\n" for value in new))
            for item in (item for item in reversed(items) if item not in kept):
                start = self.text.rindex("\n", 0, item.start_mark.index) + 1
                self._replace(start, self.text.index("\n", item.end_mark.index) + 1, "")
        elif not isinstance(node, yaml.MappingNode):
            own = [_spelled(item.value) if isinstance(item.value, str) else self._source(item) for item in kept]
            space = " " if node.value == "" else ""
            self._replace(node.start_mark.index, node.end_mark.index, f"{space}[{', '.join(own + new)}]")

    def _source(self, node: Any) -> str:
        return self.text[node.start_mark.index : node.end_mark.index]
