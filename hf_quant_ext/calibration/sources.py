"""Turns each form of `calibration_data` into a list of records: texts, chats, token ids or processor batches."""

import csv
import io
import itertools
import json
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..textfiles import read_text

SELF = "self"
FILE_LIMIT = 100_000_000
# A dataset may be endless, and calibration needs few samples.
RECORD_LIMIT = 10_000
_TEXT_FIELDS = ("text", "content", "article", "prompt", "sentence", "document", "question")
_CHAT_FIELDS = ("messages", "conversation", "conversations")


class Records(NamedTuple):
    """Each item is a string, a list of messages, a vector of token ids, or a dict of model inputs."""

    items: list[Any]
    truncated: bool = False


def checked(data: Any) -> Records | str | None:
    """Read now, so that a bad file is refused before a model is downloaded."""
    if data is None or isinstance(data, Records) or (isinstance(data, str) and data == SELF):
        return data
    if isinstance(data, str | os.PathLike):
        try:
            items = _file(Path(data))
        except OSError as error:
            raise FileNotFoundError(
                f'calibration_data: {error}. It takes "self", a file, or a list of samples.'
            ) from None
    elif isinstance(data, Mapping):
        items = [data] if not isinstance(data.get("text"), list) else data["text"]
    elif isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        items = [data] if _is_ids(data) or _is_chat(data) else data
    else:
        raise ValueError(f'calibration_data must be "self", a file or a collection of samples, not {data!r}')
    taken = list(itertools.islice(items, RECORD_LIMIT + 1))
    records = [record for number, item in enumerate(taken[:RECORD_LIMIT], 1) for record in _records(item, number)]
    if not records:
        raise ValueError(f"calibration_data is empty{f': {data}' if isinstance(data, str | os.PathLike) else ''}")
    return Records(records, len(taken) > RECORD_LIMIT)


def _file(path: Path) -> Any:
    text, kind = read_text(path, FILE_LIMIT), path.suffix.lower()
    try:
        if kind in (".jsonl", ".ndjson"):
            return [_json_line(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if kind == ".json" and text.strip():
            loaded = json.loads(text)
            lists = [v for v in loaded.values() if isinstance(v, list)] if isinstance(loaded, dict) else []
            loaded = lists[0] if len(lists) == 1 else loaded
            return loaded if isinstance(loaded, list) and not _is_chat(loaded) and not _is_ids(loaded) else [loaded]
        if kind in (".csv", ".tsv"):
            return _table(text)
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path} is not valid {kind[1:].upper()}: {error}") from None
    return ["\n".join(line.rstrip() for line in text.split("\n") if line.strip())]


def _json_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number}, column {error.colno}: {error.msg}") from None


def _table(text: str) -> list[str]:
    lines = [line.rstrip(" ") for line in text.lstrip().split("\n")]
    if lines[0].lower().startswith("sep="):  # Excel's hint
        lines = list(itertools.dropwhile(lambda line: not line, lines[1:]))
    header = lines[0] if lines else ""
    delimiter = max(",;\t", key=header.count)
    before = csv.field_size_limit(FILE_LIMIT)
    try:
        reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [[cell.strip() for cell in row] for row in reader if "".join(row).strip()]
    finally:
        csv.field_size_limit(before)
    names = [name.lower() for name in rows[0]] if rows else [_TEXT_FIELDS[0]]
    column = next((names.index(name) for name in _TEXT_FIELDS if name in names), None)
    if column is None:
        raise ValueError(f"its header needs a column named one of {', '.join(_TEXT_FIELDS)}")
    for number, row in enumerate(rows[1:], 2):
        if len(row) <= column or any(row[len(names) :]):
            raise ValueError(f"row {number} has {len(row)} cells, and the header has {len(names)}")
    return [row[column] for row in rows[1:]]


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(m, Mapping) and "role" in m for m in item)


def _is_ids(item: Any) -> bool:
    if hasattr(item, "dtype") and hasattr(item, "shape"):
        return True
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(i, numbers.Integral) for i in item)


def _records(item: Any, number: int) -> list[Any]:
    if isinstance(item, str):
        return [item.strip()] if item.strip() else []
    if _is_chat(item):
        return [list(item)]
    if _is_ids(item):
        ids = torch.as_tensor(item).cpu()
        if ids.is_floating_point() or ids.dim() not in (1, 2):
            raise ValueError(f"calibration sample {number} is a {ids.dtype} tensor of {list(ids.shape)}, not token ids")
        return [row for row in torch.atleast_2d(ids.long()) if len(row)]
    if isinstance(item, Mapping):
        fields = {str(name).strip().lower(): value for name, value in item.items()}
        if any(isinstance(value, torch.Tensor) and value.is_floating_point() for value in fields.values()):
            return [dict(item)]
        if "input_ids" in fields:
            return _unpadded(fields, number)
        for name in (*_CHAT_FIELDS, *_TEXT_FIELDS):
            if name in fields:
                values = (
                    fields[name] if isinstance(fields[name], list) and not _is_chat(fields[name]) else [fields[name]]
                )
                return [record for value in values if value is not None for record in _records(value, number)]
        raise ValueError(
            f"calibration sample {number} has the fields {', '.join(fields)}; it needs input_ids, messages, "
            f'{", ".join(_TEXT_FIELDS)}, or the tensors of a processor called with return_tensors="pt"'
        )
    raise ValueError(
        f"calibration sample {number} is a {type(item).__name__}, not a text, a chat, token ids or a batch"
    )


def _unpadded(fields: dict[str, Any], number: int) -> list[Any]:
    def rows(value: Any) -> list[Any]:
        return [row for part in ([value] if _is_ids(value) else value) for row in _records(part, number)]

    if "pixel_values" in fields or "input_features" in fields:
        raise ValueError(f'calibration sample {number} must come from a processor called with return_tensors="pt"')
    if fields.get("attention_mask") is None:
        return rows(fields["input_ids"])
    pairs = zip(rows(fields["input_ids"]), rows(fields["attention_mask"]), strict=True)
    return [ids[mask.bool()] for ids, mask in pairs if mask.any()]
