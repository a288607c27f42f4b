"""The records in a file, a folder or a data set on the Hub. Text formats need no other package."""

import csv
import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..utils.extras import require
from ..utils.messages import size
from ..utils.textfiles import COMPRESSIONS, NotText, read_text
from . import media
from .chats import as_chat
from .records import CHAT_FIELDS, TEXT_FIELDS, is_ids

FILE_LIMIT = 100_000_000
_MOST_FILES = 100_000
_JSON, _TABLES, _COLUMNAR = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
SUFFIXES = (".txt", ".md", *_JSON, *_TABLES, *_COLUMNAR, *COMPRESSIONS, *media.KINDS)
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]*))?(:(?P<split>[\w.-]+))?", re.ASCII)
_NOT_DATA = re.compile(r"(readme|license|dataset_infos?)(\..*)?|thumbs\.db|desktop\.ini", re.IGNORECASE)
_VISIBLE = re.compile(r"\S")
# One JSON array with something in it, unlike JSON Lines of arrays, where another follows with no comma between.
_ARRAY_OF_RECORDS, _SECOND_ARRAY = re.compile(r"\s*\[\s*[^\s\]]"), re.compile(r"\][ \t]*\n\s*[^\s,\]}]")
# A spreadsheet's export may have a title above its header.
_MOST_TITLE_ROWS = 5


def is_hub_name(text: str) -> bool:
    """`owner/name`, then perhaps `:subset` and `:split`. What could be a mistyped path is not sent anywhere."""
    found = _HUB_NAME.fullmatch(text)
    return found is not None and not Path(text).parent.exists() and Path(found["name"]).suffix.lower() not in SUFFIXES


def from_hub(text: str) -> Any:
    found = _HUB_NAME.fullmatch(text)
    assert found is not None
    datasets = require("datasets", f"{text} does not exist here, and reading it from the Hub")
    try:
        return datasets.load_dataset(found["name"], found["subset"] or None, split=found["split"], streaming=True)
    except Exception as error:  # the network and the library raise all kinds
        raise FileNotFoundError(
            f"{text} is neither a file nor a data set that loads from the Hub ({' '.join(str(error).split())[:400]}). "
            "Name one as owner/name, owner/name:subset or owner/name:subset:split"
        ) from None


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / f).is_file() for f in ("state.json", "dataset_info.json")
    )


def files_in(folder: Path) -> list[Path]:
    """In a fixed order, without hidden ones and those that describe the data."""
    found = []
    for parent, children, names in os.walk(folder):
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        if len(found) > _MOST_FILES:
            raise ValueError(f"{folder} holds too many files: the limit is {_MOST_FILES}")
    found = [path for path in found if not _NOT_DATA.fullmatch(path.name)] or found
    # Such a table names the pictures or sounds beside it, and gives their text.
    described = {path.parent for path in found if path.stem == "metadata"}
    found = [path for path in found if path.suffix.lower() not in media.KINDS or described.isdisjoint(path.parents)]
    total = sum(path.stat().st_size for path in found if path.suffix.lower() not in (*media.KINDS, *_COLUMNAR))
    if total > FILE_LIMIT:
        raise ValueError(f"The text in {folder} is {size(total)}, and the limit is {size(FILE_LIMIT)}")
    return found


def read(path: Path) -> Any:
    """The file's records, or for JSON whatever it holds."""
    kind = (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    if is_saved_dataset(path):
        return require("datasets", f"Reading {path}").load_from_disk(str(path))
    if kind in media.KINDS and path.is_file():
        return [{"bytes": None, "path": str(path)}]
    if kind in _COLUMNAR and path.is_file():
        return _columnar(path, kind)
    try:
        if kind == ".pdf":  # which may well decode
            raise NotText
        text = read_text(path, FILE_LIMIT)
    except NotText:
        if kind in (*SUFFIXES, ""):
            raise
        raise ValueError(
            f"{path} is a {kind} file, which is not read. Unpack it, or export its text as .txt, .jsonl, .csv or "
            ".parquet. Pictures and sounds are read too."
        ) from None
    if kind in (*_JSON, *_TABLES):
        name = kind[1:].upper()
        return _json_records(text, path, name) if kind in _JSON else _named_errors(_table(text), path, name)
    tidied = ("".join(f"{line.rstrip()}\n" for line in lines if line.strip()) for lines in _line_blocks(text))
    return ["".join(tidied)[:-1]]


def _line_blocks(text: str) -> Iterator[list[str]]:
    """Its lines, about a megabyte at a time. All at once, short ones would take twenty times the text's memory."""
    start = 0
    while start <= len(text):
        end = found if (found := text.find("\n", start + (1 << 20))) >= 0 else len(text)
        yield text[start:end].split("\n")
        start = end + 1


def _named_errors(records: Iterator[Any], path: Path, kind: str) -> Iterator[Any]:
    try:
        yield from records
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path} is not valid {kind}: line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path} is not valid {kind}: {error}") from None


def _columnar(path: Path, kind: str) -> Iterator[Any]:
    """Streamed, so the file may be of any size."""
    datasets = require("datasets", f"Reading {path}, a {kind} file,")
    try:
        if kind == ".arrow":
            yield from undecoded(datasets.Dataset.from_file(str(path)))
        else:
            yield from undecoded(datasets.IterableDataset.from_parquet(glob.escape(str(path.absolute()))))
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is not a valid {kind} file: {error}") from None


def undecoded(dataset: Any) -> Iterable[Any]:
    """Pictures and sounds stay as files, since few will be used, and the library needs FFmpeg to decode sound."""
    for name, feature in (dataset.features or {}).items():
        if type(feature).__name__ in ("Audio", "Image") and feature.decode and not _is_transformed(dataset):
            dataset = dataset.cast_column(name, type(feature)(decode=False))
    return dataset


def _is_transformed(dataset: Any) -> bool:
    """The user's function expects decoded values."""
    return getattr(dataset, "format", {}).get("type") == "custom"


def _json_records(text: str, path: Path, kind: str) -> Any:
    """Parsed only as far as they are read. A file may also be one chat, one row of token ids, or one object."""
    is_one_array = _ARRAY_OF_RECORDS.match(text) is not None and _SECOND_ARRAY.search(text) is None
    values = _named_errors(_array_items(text) if is_one_array else _json_values(text), path, kind)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and not is_one_array and isinstance(first[0], list | dict):
        return first[0]
    records = itertools.chain(first, values)
    return list(records) if as_chat(first) is not None or is_ids(first) else records


def _json_values(text: str, end: int = 0) -> Iterator[Any]:
    """One value, or many: JSON Lines often goes by the name .json."""
    decoder = json.JSONDecoder()
    while found := _VISIBLE.search(text, end):
        value, end = decoder.raw_decode(text, found.start())
        yield value


def _array_items(text: str) -> Iterator[Any]:
    decoder, mark = json.JSONDecoder(), _VISIBLE.search(text)
    while mark is not None and mark[0] != "]":
        start = _VISIBLE.search(text, mark.end())
        value, end = decoder.raw_decode(text, start.start() if start else len(text))
        yield value
        if (mark := _VISIBLE.search(text, end)) is None or mark[0] not in ",]":
            raise json.JSONDecodeError("Expecting ',' delimiter", text, end)
    yield from _json_values(text, mark.end() if mark else len(text))


def _names_text(cell: str) -> bool:
    return cell.strip(' "').lower() in (*TEXT_FIELDS, *CHAT_FIELDS, "file_name")


def _table_lines(text: str) -> Iterator[str]:
    """From the header on."""
    lines: Iterator[str] = (line.rstrip(" ") for block in _line_blocks(text.lstrip()) for line in block)
    if text.lstrip()[:4].lower() == "sep=":  # Excel's hint
        lines = itertools.dropwhile(lambda line: not line, itertools.islice(lines, 1, None))
    first = list(itertools.islice(lines, _MOST_TITLE_ROWS + 1))
    cells = [[cell for cell in re.split(r"[,;\t|]", line) if cell.strip()] for line in first]
    titles = len(list(itertools.takewhile(lambda row: len(row) < 2 and not any(map(_names_text, row)), cells)))
    has_titles = titles < len(cells) and any(map(_names_text, cells[titles]))
    return itertools.chain(first[titles:] if has_titles else first, lines)


def _table_rows(text: str) -> Iterator[list[str]]:
    lines = _table_lines(text)
    header = next(lines, "")
    ended = (f"{line}\n" for line in itertools.chain([header], lines))
    reader = csv.reader(ended, delimiter=max(",;\t|", key=header.count), skipinitialspace=True, strict=True)
    while True:
        before = csv.field_size_limit(FILE_LIMIT)  # the whole process's, so it is raised only for the moment
        try:
            row = next(reader, None)
        finally:
            csv.field_size_limit(before)
        if row is None:
            return
        if "".join(row).strip():
            yield [cell.strip() for cell in row]


def _table(text: str) -> Iterator[dict[str, str]]:
    rows = _table_rows(text)
    names = next(rows, [])
    known = [place for place, name in enumerate(names) if _names_text(name)]
    if not known and not all(re.fullmatch(r"([^\W\d][\w-]{0,39})?", name, re.ASCII) for name in names):
        raise ValueError("its first row must be a header, with a column named text")
    unique = [name if names.index(name) == place else f"{name} {place}" for place, name in enumerate(names)]
    for number, row in enumerate(rows, 2):
        if len(row) <= min(known, default=0) or any(row[len(names) :]):
            raise ValueError(f"row {number} has {len(row)} cells, and the header has {len(names)}")
        yield dict(zip(unique, row, strict=False))
