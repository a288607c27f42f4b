"""Which files of an older model a new save must take away, in a folder or in a repository."""

from pathlib import Path
from typing import Any, NamedTuple

from ..formats import OUR_KEY
from . import modelfiles


class Superseded(NamedTuple):
    replaced: list[Path]  # the new save has their like
    misleading: list[Path]  # it has not, but a loader would pick them up


def _loading_config(folder: Path) -> dict[str, Any] | None:
    """What in config.json decides how weights are read."""
    if (config := modelfiles.config_in(folder)) is not None:
        config.pop("transformers_version", None)
        config.pop("dtype", None)
        if isinstance(config.get("quantization_config"), dict):
            config["quantization_config"].pop(OUR_KEY, None)
    return config


def superseded(old: Path, new: Path, variant: str | None, name: str) -> Superseded:
    """The files in `old`, for the save of `variant` in `new`. `name` is what the user calls `old`."""
    weights = modelfiles.variants(old)
    own = weights.pop(variant, [])
    others = [path for paths in weights.values() for path in paths]
    if _loading_config(old) in (None, _loading_config(new)):
        others = []
    if others and variant is not None:
        raise FileExistsError(
            f"{name} holds {others[-1].name}, of another model. Variants share one config.json, and this one's would "
            "misread it. Save into another folder."
        )
    # transformers never removes weights of an older format, and would fall back to them.
    older = [path for path in own if path.name.startswith("pytorch_model")]
    replaced = [path for path in (*own, old / "generation_config.json") if path not in older and path.exists()]
    return Superseded(replaced, [*older, *others, *modelfiles.adapter_files(old)])
