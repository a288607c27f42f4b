"""What sentence-transformers keeps beside a model."""

import json
import os
from pathlib import Path

from ..utils.errors import CheckpointError
from .modelfiles import read_json

_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
# Before version 6, it stored a flag for each mode.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def sentence_class(folder: Path) -> str | None:
    """The class that opens the folder, if it is one of that library's."""
    if not (folder / "modules.json").is_file():
        return None
    settings = folder / "config_sentence_transformers.json"
    named = read_json(settings).get("model_type") if settings.is_file() else None
    return named if named in _CLASSES else _CLASSES[0]


def sentence_modules(folder: Path) -> list[tuple[str, Path]]:
    """Each one's class and folder."""
    if not (path := folder / "modules.json").is_file():
        return []
    try:
        return [(str(part["type"]), folder / part["path"]) for part in json.loads(path.read_bytes())]
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is not a list of modules: {error}") from None


def module_kinds(folder: Path) -> list[str]:
    return [kind.rpartition(".")[2] for kind, _ in sentence_modules(folder)]


def module_folders(folder: Path) -> list[Path]:
    """The subfolders that hold its modules, with those of a router's branches."""
    places = [place for _, place in sentence_modules(folder)]
    for place in list(places):
        if (router := place / "router_config.json").is_file():
            places += [place / name for name in read_json(router).get("types", ())]
    for place in places:
        if not Path(os.path.abspath(place)).is_relative_to(os.path.abspath(folder)):
            raise CheckpointError(f"{folder / 'modules.json'} names {place}, which is outside the model's folder")
    return [place for place in places if place != folder]


def pooling_modes(folder: Path) -> list[str]:
    """How the tokens' vectors become the text's. Empty if the folder does not say."""
    places = [place for kind, place in sentence_modules(folder) if kind.endswith(".Pooling")]
    if not places:
        return []
    settings = read_json(places[0] / "config.json")
    modes = settings.get("pooling_mode") or [mode for flag, mode in _FLAGS.items() if settings.get(flag)] or "mean"
    return [modes] if isinstance(modes, str) else modes
