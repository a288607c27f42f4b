"""Reads a GGUF file, or the parts of a split one. Nothing here imports torch.

The gguf package's own reader makes an array for each token, which takes seconds and hundreds of megabytes, and it
follows a damaged count without end.
"""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from ..utils.errors import CheckpointError
from ..utils.extras import require

SUFFIX = ".gguf"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
# struct's codes, by GGUF's numbers for the other types of a value.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_USUAL_ALIGNMENT, _MOST_DIMENSIONS = 32, 4
_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)


def is_gguf(name: str | Path) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() == SUFFIX and not path.is_dir()


class Field(NamedTuple):
    value: Any  # texts are bytes, since a token need not be valid UTF-8
    kind: int
    item_kind: int | None  # of an array


class StoredTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in torch's order
    kind: str  # its type's name, or its number if the gguf package does not know it
    data: memoryview  # mapped


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at = data, 0

    def _take(self, count: int) -> bytes:
        if self.at + count > len(self._data):
            raise ValueError("its header runs past its end")
        self.at += count
        return self._data[self.at - count : self.at]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self) -> int:
        """Of things that take at least 8 bytes each."""
        if self.at + 8 * (count := self.number("Q")) > len(self._data):
            raise ValueError("its header runs past its end")
        return count

    def text(self) -> bytes:
        return self._take(self.number("Q"))

    def field(self) -> Field:
        kind = self.number("I")
        item = self.number("I") if kind == _ARRAY else kind
        if item != _STRING and item not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {item}")
        if kind != _ARRAY:
            return Field(self.text() if kind == _STRING else self.number(_NUMBERS[kind]), kind, None)
        if item == _STRING:
            return Field([self.text() for _ in range(self.count())], kind, item)
        return Field(self.numbers(_NUMBERS[item], self.number("Q")), kind, item)


def _parse(data: mmap.mmap) -> tuple[dict[str, Field], list[StoredTensor]]:
    gguf, cursor = require("gguf", "Reading GGUF"), _Cursor(data)
    if cursor.numbers("s", 4)[0] != b"GGUF":
        raise ValueError("it does not start as a GGUF file does")
    if (version := cursor.number("I")) not in _VERSIONS:
        raise ValueError(f"its version is {version}, and we read little-endian files of versions 2 and 3")
    tensor_count, field_count = cursor.count(), cursor.count()
    fields = {cursor.text().decode(): cursor.field() for _ in range(field_count)}
    entries = []
    for _ in range(tensor_count):
        name, dimensions = cursor.text().decode(), cursor.number("I")
        if not 0 < dimensions <= _MOST_DIMENSIONS:
            raise ValueError(f"{name[:64]!r} has {dimensions} dimensions")
        entries.append((name, cursor.numbers("Q", dimensions)[::-1], cursor.number("I"), cursor.number("Q")))
    alignment = fields["general.alignment"].value if "general.alignment" in fields else _USUAL_ALIGNMENT
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start, tensors = cursor.at + -cursor.at % alignment, []
    following = [*(offset for *_, offset in entries[1:]), len(data) - start]
    sizes = {int(kind): (kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
    for (name, shape, number, offset), end in zip(entries, following, strict=False):
        kind, weights, block_bytes = sizes.get(number, (f"type {number}", 0, 0))
        count = math.prod(shape) // weights * block_bytes if weights else end - offset
        if start + offset + count > len(data):
            raise ValueError(f"it ends before {name} does")
        if not 0 <= count <= end - offset or offset % alignment or (weights and shape[-1] % weights):
            raise ValueError(f"the shape or the place of {name} is wrong")
        tensors.append(StoredTensor(name, shape, kind, memoryview(data)[start + offset : start + offset + count]))
    return fields, tensors


def _read(path: Path) -> tuple[dict[str, Field], list[StoredTensor]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}")
    try:
        with path.open("rb") as file:
            # Linux would refuse a writable mapping that is larger than the memory.
            return _parse(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except ValueError as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from None


def parts_of(path: Path) -> list[Path]:
    """All the parts of a split file, given any of them."""
    if (found := _PART.search(path.name)) is None:
        return [path]
    stem, total = path.name[: found.start()], found[1]
    return [path.with_name(f"{stem}-{n + 1:05}-of-{total}{found[2]}") for n in range(int(total))] or [path]


class GgufFile:
    def __init__(self, path: str | Path) -> None:
        self.paths = parts_of(Path(path).expanduser())
        parts = list(map(_read, self.paths))
        self.fields, self.tensors = parts[0][0], [tensor for _, tensors in parts for tensor in tensors]
        if (count := self.get("split.count", 1)) not in (0, len(parts)):
            raise CheckpointError(f"{path} is one of {count} parts, whose names must end as in -00001-of-00002.gguf")
        names = {tensor.name for tensor in self.tensors}
        if not len(names) == len(self.tensors) == self.get("split.tensors.count", len(names)):
            raise CheckpointError(f"{path} is damaged, or has parts of two files: tensors are missing or repeated")
        if not isinstance(self.get("general.architecture"), str):
            raise CheckpointError(f"{path} is damaged, or is no model: it names no architecture")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.fields[key].value if key in self.fields else default
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def setting(self, key: str, default: Any = None) -> Any:
        """One of its architecture's."""
        return self.get(f"{self.get('general.architecture')}.{key}", default)

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)
