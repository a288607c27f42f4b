"""Turns each form of `calibration_data` into a list of samples."""

import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from . import datafiles
from .chats import as_chat
from .datafiles import FILE_LIMIT
from .records import CHAT_FIELDS, TEXT_FIELDS, Record, WithMedia, is_batch, is_ids, plain

SELF, BUILTIN = "self", "builtin"
# A data set may be endless, and calibration needs few samples.
RECORD_LIMIT = 10_000
MEDIA_LIMIT = 1_000
_FORMS = '"builtin", "self", a file, a folder, a data set, or a list of samples'


class Records(NamedTuple):
    items: list[Any]  # see `Record.samples`
    truncated: bool = False


def checked(data: Any) -> Records | str | None:
    """Read now, so that a bad file is refused before a model is downloaded."""
    if data is None or isinstance(data, Records) or (isinstance(data, str) and data in (SELF, BUILTIN)):
        return data
    try:
        records = _first(_from_name(data) if isinstance(data, str | os.PathLike) else _from_collection(data))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"calibration_data: {error}. It takes {_FORMS}.") from None
    except RecursionError:
        raise ValueError("calibration_data is nested too deeply") from None
    if not records.items:
        raise ValueError(f"calibration_data is empty{f': {data}' if isinstance(data, str | os.PathLike) else ''}")
    return records


def digest(data: Records | str | None) -> str:
    """Changes whenever the data does."""

    def spelled(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value), value.stat().st_size, value.stat().st_mtime_ns
        return value.tolist() if hasattr(value, "tolist") else hashlib.sha256(repr(value).encode()).hexdigest()

    return hashlib.sha256(json.dumps(data, default=spelled).encode()).hexdigest()


def _first(rows: Iterator[tuple[Record, Any]]) -> Records:
    items: list[Any] = []
    characters = media = 0
    for number, (record, row) in enumerate(rows):
        for item in record.samples(row):
            if len(items) == RECORD_LIMIT or media == MEDIA_LIMIT or characters > FILE_LIMIT:
                return Records(items, True)
            items.append(item)
            characters += len(item) if isinstance(item, str) else 0
            media += isinstance(item, WithMedia | dict)
        if number == RECORD_LIMIT:  # of which some were blank
            return Records(items, True)
    return Records(items)


def _from_name(name: str | os.PathLike[str]) -> Iterator[tuple[Record, Any]]:
    path = Path(name).expanduser()
    if isinstance(name, str) and (not name.strip() or "\n" in name or len(name) > 1000):
        raise ValueError("A string as calibration_data names a file or a data set. Put text itself in a list.")
    if isinstance(name, str) and not os.path.exists(path) and datafiles.is_hub_name(name):
        yield from _numbered(_rows(datafiles.from_hub(name)), name, Path())
    elif not os.path.exists(path):
        raise FileNotFoundError(f"{path} does not exist")
    else:
        files = datafiles.files_in(path) if path.is_dir() and not datafiles.is_saved_dataset(path) else [path]
        yield from _in_turn(_numbered(_rows(datafiles.read(file)), str(file), file.parent) for file in files)


def _in_turn(sources: Iterable[Iterator[tuple[Record, Any]]]) -> Iterator[tuple[Record, Any]]:
    """A row from each, so that every file has its share of the samples that are read."""
    while True:
        unfinished = []
        for source in sources:
            for row in itertools.islice(source, 1):
                unfinished.append(source)
                yield row
        if not (sources := unfinished):
            return


def _numbered(rows: Iterable[Any], source: str, folder: Path) -> Iterator[tuple[Record, Any]]:
    return ((Record(f"sample {number} of {source}", folder), row) for number, row in enumerate(rows, 1))


def _from_collection(data: Any) -> Iterator[tuple[Record, Any]]:
    # Among texts, one that only looks like the name of a file is a text.
    all_files = isinstance(data, list | tuple) and all(_has_suffix(item) and " " not in item for item in data)
    if all_files or (isinstance(data, list | tuple) and all(isinstance(item, os.PathLike) for item in data)):
        yield from _in_turn(_from_name(Path(item)) for item in data)
        return
    for record, row in _numbered(_rows(data), "calibration_data", Path()):
        if isinstance(row, os.PathLike) or (_has_suffix(row) and os.path.isfile(os.path.expanduser(row))):
            yield from _from_name(Path(row))
        else:
            yield record, row


def _has_suffix(item: Any) -> bool:
    return isinstance(item, str) and item[-10:].lower().endswith(datafiles.SUFFIXES) and "\n" not in item


def _is_instance(data: Any, package: str, *classes: str) -> bool:
    """Without importing the package."""
    module = sys.modules.get(package)
    return any(isinstance(data, getattr(module, name, ())) for name in classes)


def _rows(data: Any) -> Iterable[Any]:
    if _is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        # The other splits are for measuring, unless there are only those.
        splits = [name for name in data if str(name).startswith("train")] or list(data)
        return itertools.chain.from_iterable(_rows(data[name]) for name in splits)
    if _is_instance(data, "datasets", "Dataset", "IterableDataset"):
        return datafiles.undecoded(data)
    if _is_instance(data, "pandas", "DataFrame"):
        names = [f"{name} {at}" if name in data.columns[:at] else name for at, name in enumerate(data.columns)]
        return (dict(zip(names, row, strict=True)) for row in data.itertuples(index=False, name=None))
    if _is_instance(data, "polars", "DataFrame"):
        return data.iter_rows(named=True)
    if _is_instance(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return data.slice(0, RECORD_LIMIT + 1).to_pylist()
    if isinstance(data, DataLoader):
        return _loader_rows(data)
    if isinstance(data, Mapping):
        return _columns_as_rows(data)
    if hasattr(data, "columns"):  # iterating over a table gives its column names
        raise ValueError(f"calibration_data is a {type(data).__name__}. Pass a column of it, or a list of its rows.")
    data = plain(data)
    if is_ids(data) or as_chat(data) is not None or type(data).__module__.startswith("PIL."):
        return [data]
    if isinstance(data, bytes | bytearray) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise ValueError(f"calibration_data must be {_FORMS}, not a {type(data).__name__}")
    return _indexed(data) if hasattr(data, "__len__") and not isinstance(data, Iterable) else data


def _indexed(data: Any) -> Iterator[Any]:
    """A torch data set need not raise IndexError at its end."""
    return (data[index] for index in range(len(data)))


def _columns_as_rows(data: Mapping[Any, Any]) -> Iterable[Any]:
    """A dict of columns, such as a slice of a data set. Any other dict is one record."""
    if is_batch(data):
        return [data]
    columns = {name: plain(value) for name, value in data.items()}
    lengths = {len(c) if isinstance(c, list | tuple) or is_ids(c) else None for c in columns.values()}
    ids = columns.get("input_ids")
    if isinstance(ids, list) and ids and isinstance(ids[0], torch.Tensor) and len(ids) > ids[0].numel():
        return [data]  # it may be a DataLoader's batch, which `Record` tells apart
    has_rows = not is_ids(ids) if ids is not None else not columns.keys().isdisjoint((*TEXT_FIELDS, *CHAT_FIELDS))
    if not has_rows or len(lengths) != 1 or None in lengths or any(as_chat(c) for c in columns.values()):
        return [data]
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _loader_rows(loader: DataLoader[Any]) -> Iterable[Any]:
    """torch's default collation turns lists on their side, so its data set is read instead."""
    if loader.collate_fn is not default_collate:
        return loader
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset):
        rows = iter(dataset)
    else:
        rows = (dataset[index] for batch in loader.batch_sampler or () for index in batch)
    batches = iter(lambda: list(itertools.islice(rows, loader.batch_size or 1)), [])
    return (row for batch in batches for row in ([default_collate(batch)] if is_batch(batch[0]) else batch))
