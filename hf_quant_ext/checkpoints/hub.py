"""A model on the Hub, downloaded, or read a few bytes at a time. Nothing here imports torch."""

import contextlib
import fnmatch
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import HfFileSystem, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..utils.errors import CheckpointError
from . import modelfiles

_SETTINGS = ("config.json", "*.index*.json", "modules.json", modelfiles.ADAPTER_CONFIG, *modelfiles.OF_QUANTIZERS)
_LARGEST_HEADER = 100_000_000  # the limit of safetensors itself


class HubModel:
    def __init__(self, name: str, folder: Path, with_code: bool) -> None:
        """`folder` gets the settings, and an empty file for each other one, so that it lists as the model's would."""
        self.name, self.folder, self._hub = name, folder, HfFileSystem()
        try:
            validate_repo_id(name)
            listed: list[Any] = self._hub.ls(name)
        except Exception as error:  # each release of the Hub's client has the errors of another HTTP library
            reason = str(error).strip().split("\n")[0]
            raise FileNotFoundError(f"{name} is not a folder, nor a model that the Hub shows ({reason})") from None
        self.sizes: dict[str, int] = {Path(f["name"]).name: f["size"] for f in listed if f["type"] == "file"}
        wanted = (*_SETTINGS, "*.py") if with_code else _SETTINGS
        for file, size in self.sizes.items():
            is_wanted = any(fnmatch.fnmatchcase(file, pattern) for pattern in wanted)
            (folder / file).write_bytes(self.read(file, 0, size) if is_wanted else b"")

    def read(self, file: str, start: int, end: int) -> bytes:
        if start == end:
            return b""
        with self._hub.open(f"{self.name}/{file}", cache_type="none") as remote:  # or it would read megabytes ahead
            remote.seek(start)
            return remote.read(end - start)

    def header(self, file: str) -> dict[str, Any]:
        """Each tensor of a safetensors file, with `data_offsets` counted from the start of the file."""
        if not file.endswith(".safetensors"):
            raise ValueError(f"{self.name} holds {file}, which has no header to read. Download it to inspect it.")
        try:
            length = int.from_bytes(self.read(file, 0, 8), "little")
            if length > min(_LARGEST_HEADER, self.sizes[file] - 8):
                raise ValueError("its header is too long")
            tensors = {k: v for k, v in json.loads(self.read(file, 8, 8 + length)).items() if k != "__metadata__"}
            for tensor in tensors.values():
                tensor["data_offsets"] = [8 + length + offset for offset in tensor["data_offsets"]]
            if (end := max((t["data_offsets"][1] for t in tensors.values()), default=8 + length)) != self.sizes[file]:
                raise ValueError(f"it has {self.sizes[file]} bytes, and its header describes {end}")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{self.name}/{file} is missing, truncated or damaged: {error}") from None
        return tensors


def download(name: str, revision: str | None, variant: str | None) -> Path:
    """One copy of the weights, and everything that is not one."""

    def fetch(**patterns: Any) -> Path:
        # Given a commit, some releases of the Hub's client ask for its files even in offline mode.
        return Path(
            snapshot_download(name, revision=revision, local_files_only=huggingface_hub.is_offline_mode(), **patterns)
        )

    tags = [f".{variant}"] if variant else ["", ".*"]
    try:
        fetch(ignore_patterns=list(modelfiles.COPIES))
        for tag, (stem, kind) in itertools.product(tags, (("model", "safetensors"), ("pytorch_model", "bin"))):
            wanted = [f"{stem}{tag}.{kind}", f"{stem}.{kind}.index{tag}.json"]
            path = fetch(allow_patterns=[*wanted, f"{stem}{tag}-*.{kind}", f"{stem}.{kind}-*", "qmodel.pt"])
            if any(any(path.glob(pattern)) for pattern in wanted):
                break
    except (OSError, HFValidationError) as error:
        reason = str(error).strip().split("\n")[0]
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model that downloads from the Hub ({reason})"
        ) from None
    return path


@contextlib.contextmanager
def without_weights(name: str, with_code: bool) -> Iterator[tuple[Path, HubModel | None]]:
    """A local folder, or one that stands in for a model on the Hub."""
    if (path := Path(name).expanduser()).is_dir():
        yield path, None
    elif os.path.lexists(path):
        raise NotADirectoryError(f"{name} is not a folder; give the one that holds config.json")
    elif huggingface_hub.is_offline_mode():
        yield download(name, None, None), None
    else:
        with tempfile.TemporaryDirectory() as folder:
            try:
                yield Path(folder), HubModel(name, Path(folder), with_code)
            except FileNotFoundError as error:  # the stand-in's path would mean nothing to the user
                raise FileNotFoundError(str(error).replace(folder, name)) from None
