"""The records in a file, a folder or a data set on the Hub. Text formats need no other package."""

import csv
import glob
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...utils.extras import require
from ...utils.messages import size
from ...utils.textfiles import COMPRESSIONS, NotText, read_text
from . import media
from .records import CHAT_FIELDS, TEXT_FIELDS

FILE_LIMIT = 100_000_000
_MOST_FILES = 100_000
_JSON, _TABLES, _COLUMNAR = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
SUFFIXES = (".txt", ".md", *_JSON, *_TABLES, *_COLUMNAR, *COMPRESSIONS, *media.KINDS)
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]*))?(:(?P<split>[\w.-]+))?", re.ASCII)
_NOT_DATA = re.compile(r"(readme|license|dataset_infos?)(\..*)?|thumbs\.db|desktop\.ini", re.IGNORECASE)
# A spreadsheet's export may have a title above its header.
_MOST_TITLE_ROWS = 5


def is_hub_name(text: str) -> bool:
    """`owner/name`, then perhaps `:subset` and `:split`. What could be a mistyped path is not sent anywhere."""
    found = _HUB_NAME.fullmatch(text)
    return found is not None and not Path(text).parent.exists() and Path(found["name"]).suffix.lower() not in SUFFIXES


def from_hub(text: str) -> Any:
    found = _HUB_NAME.fullmatch(text)
    assert found is not None
    datasets = require("datasets", "datasets", f"{text} does not exist here, and reading it from the Hub")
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
        return require("datasets", "datasets", f"Reading {path}").load_from_disk(str(path))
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
    try:
        if kind in _JSON:
            values = list(_json_values(text))
            return values[0] if len(values) == 1 and isinstance(values[0], list | dict) else values
        if kind in _TABLES:
            return _table(text)
    except (ValueError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path} is not valid {kind[1:].upper()}: {error}") from None
    return ["\n".join(line.rstrip() for line in text.split("\n") if line.strip())]


def _columnar(path: Path, kind: str) -> Iterator[Any]:
    """Streamed, so the file may be of any size."""
    datasets = require("datasets", "datasets", f"Reading {path}, a {kind} file,")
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


def _json_values(text: str) -> Iterator[Any]:
    """One value, or many: JSON Lines often goes by the name .json."""
    decoder, start, end = json.JSONDecoder(), re.compile(r"\S"), 0
    while found := start.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
        yield value


def _names_text(cell: str) -> bool:
    return cell.strip(' "').lower() in (*TEXT_FIELDS, *CHAT_FIELDS, "file_name")


def _table(text: str) -> list[dict[str, str]]:
    lines = [line.rstrip(" ") for line in text.lstrip().split("\n")]
    if lines[0].lower().startswith("sep="):  # Excel's hint
        lines = list(itertools.dropwhile(lambda line: not line, lines[1:]))
    cells = [[cell for cell in re.split(r"[,;\t|]", line) if cell.strip()] for line in lines[: _MOST_TITLE_ROWS + 1]]
    titles = len(list(itertools.takewhile(lambda row: len(row) < 2 and not any(map(_names_text, row)), cells)))
    if titles < len(cells) and any(map(_names_text, cells[titles])):
        lines = lines[titles:]
    delimiter = max(",;\t|", key=(lines[0] if lines else "").count)
    before = csv.field_size_limit(FILE_LIMIT)
    try:
        reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [[cell.strip() for cell in row] for row in reader if "".join(row).strip()]
    finally:
        csv.field_size_limit(before)
    if not rows:
        return []
    names = rows[0]
    known = [place for place, name in enumerate(names) if _names_text(name)]
    if not known and not all(re.fullmatch(r"([^\W\d][\w-]{0,39})?", name, re.ASCII) for name in names):
        raise ValueError("its first row must be a header, with a column named text")
    for number, row in enumerate(rows[1:], 2):
        if len(row) <= min(known, default=0) or any(row[len(names) :]):
            raise ValueError(f"row {number} has {len(row)} cells, and the header has {len(names)}")
    unique = [name if names.index(name) == place else f"{name} {place}" for place, name in enumerate(names)]
    return [dict(zip(unique, row, strict=False)) for row in rows[1:]]
