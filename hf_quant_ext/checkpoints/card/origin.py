"""Which Hub model a checkpoint came from, and under what licence. Local paths are never recorded."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from transformers import PreTrainedConfig

from ...formats import OUR_KEY
from ...utils.textfiles import decode
from .front_matter import split_card

_REPO_ID = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_CACHED = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]")
_SNAPSHOT = re.compile(r"models--[\w.-]+/snapshots/(?P<revision>[0-9a-f]{40})/(?:(?P<subfolder>.+)/)?[^/]+$")
_LICENSE_FIELDS = ("license", "license_name", "license_link")
_SIZES = ("hidden_size", "num_hidden_layers")


class Origin(NamedTuple):
    base_model: str | None = None
    license: dict[str, str] | None = None  # the licence fields of its card
    revision: str | None = None  # the commit, as a branch moves on
    subfolder: str | None = None
    task: dict[str, list[str]] | None = None  # its card's `pipeline_tag` and `language`

    def saved(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


def card_data(path: Path) -> dict[str, Any]:
    """A card's metadata. A card that is absent or unreadable has none."""
    try:
        text = decode(path.read_bytes(), path).replace("\r\n", "\n")
        data = yaml.load(split_card(text)[0], yaml.BaseLoader)  # every value stays a string
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return data if isinstance(data, dict) else {}


def license_in(data: dict[str, Any]) -> dict[str, str] | None:
    return {name: data[name] for name in _LICENSE_FIELDS if isinstance(data.get(name), str) and data[name]} or None


def task_in(data: dict[str, Any]) -> dict[str, list[str]] | None:
    given = {name: data.get(name) for name in ("pipeline_tag", "language")}
    lists = {name: [value] if isinstance(value, str) else value for name, value in given.items() if value}
    return {name: v for name, v in lists.items() if isinstance(v, list) and all(isinstance(x, str) for x in v)} or None


def public_name(folder: str | Path) -> str | None:
    """The name on the Hub of a folder in its cache."""
    return "/".join(cached.groups()) if (cached := _CACHED.search(str(folder))) else None


def snapshot_of(files: list[str] | None) -> dict[str, str]:
    """The `revision` and any `subfolder` that give these very files again, if they are in the Hub's cache."""
    found = _SNAPSHOT.search(Path(files[0]).as_posix()) if files else None
    return {name: value for name, value in found.groupdict().items() if value} if found else {}


def recorded_snapshot(section: dict[str, Any]) -> dict[str, str]:
    return {name: section[name] for name in ("revision", "subfolder") if name in section}


def find_origin(config: PreTrainedConfig, files: list[str] | None, stored: dict[str, Any] | None) -> Origin:
    """`stored` is the `quantization_config` of a checkpoint that is quantized already."""
    name = str(config.name_or_path)
    data = card_data(Path(files[0]).parent / "README.md") if files else {}
    base: Any = None
    if stored is not None:
        base = stored.get(OUR_KEY, {}).get("base_model") or data.get("base_model")
        base = base[0] if isinstance(base, list) and len(base) == 1 else base
        data = stored.get(OUR_KEY, {}).get("license", {}) | stored.get(OUR_KEY, {}).get("task", {}) | data
    elif cached := public_name(name):
        base = cached
    elif files and not Path(name).exists():
        base = name
    if not (isinstance(base, str) and _REPO_ID.fullmatch(base)):
        return Origin(None, license_in(data), task=task_in(data))
    snapshot = snapshot_of(files) if stored is None else recorded_snapshot(stored.get(OUR_KEY, {}))
    return Origin(base, license_in(data), snapshot.get("revision"), snapshot.get("subfolder"), task_in(data))


def _repository(config: PreTrainedConfig) -> Path | None:
    """The folder or the cached snapshot that the config's name stands for."""
    name = str(config.name_or_path)
    if not name or Path(name).exists():
        return Path(name) if name else None
    try:
        return Path(snapshot_download(name, local_files_only=True, allow_patterns=[]))
    except (OSError, HFValidationError):
        return None


def _describes(path: Path, config: PreTrainedConfig) -> bool:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    parts = [part for part in (stored, *stored.values()) if isinstance(part, dict)] if isinstance(stored, dict) else []
    # A model may be one part of its checkpoint, such as the language model.
    return any(
        part.get("model_type") == config.model_type
        and all(part.get(name) in (None, getattr(config, name, None)) for name in _SIZES)
        for part in parts
    )


def source_subfolder(config: PreTrainedConfig) -> str:
    """A model does not remember the `subfolder` of its load, so this is the first one whose config is like its own."""
    if (root := _repository(config)) is None or _describes(root / "config.json", config):
        return ""
    paths = sorted([*root.glob("*/config.json"), *root.glob("*/*/config.json")])
    return next((path.parent.relative_to(root).as_posix() for path in paths if _describes(path, config)), "")


def source_folder(config: PreTrainedConfig) -> Path | None:
    """Where a model whose load is long over came from, if that is still on disk."""
    return None if (root := _repository(config)) is None else root / source_subfolder(config)


def origin_in_memory(config: PreTrainedConfig) -> Origin:
    folder = source_folder(config)
    origin = find_origin(config, None if folder is None else [str(folder / "config.json")], None)
    # A model that was loaded by its name does not remember from which commit.
    return origin if public_name(config.name_or_path) else origin._replace(revision=None, subfolder=None)
