"""Checks a checkpoint's headers against an empty model, before any weight is read."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from ..config import ExtConfig
from ..formats import OUR_KEY, CheckpointError, reader_for
from ..utils import compat
from ..utils.messages import format_names, warn
from . import folders, modelfiles
from .files import Files
from .inventory import Inventory
from .reading import Entry, Locator, cache_scales, read_entries


class Examination(NamedTuple):
    model: PreTrainedModel  # empty, and in floating point
    files: Files
    locator: Locator
    entries: list[Entry]
    inventory: Inventory
    cache_scales: list[tuple[nn.Module, str, str]]

    def refuse_damage(self) -> None:
        if damage := self.inventory.damage():
            raise CheckpointError(". ".join(damage[:3]))

    def leave_out_absent(self, loaded: PreTrainedModel) -> None:
        """Keeps what transformers has filled with random numbers out of a save."""
        if absent := self.inventory.absent():
            setattr(loaded, compat.IGNORED_ON_SAVE, {*(getattr(loaded, compat.IGNORED_ON_SAVE) or ()), *absent})
            warn(f"The source has no {format_names(absent)}, so the output has none.")


def examine_files(
    model: PreTrainedModel, files: Files, transforms: list[Any], stored: dict[str, Any] | None
) -> Examination:
    """Raises CheckpointError for what must not load. `stored` is the checkpoint's `quantization_config`, if any."""
    locator, entries, scales = Locator(model, transforms), [], []
    if stored:
        reader = reader_for(stored)
        entries = read_entries(model, files, reader, locator, stored.get(OUR_KEY))
        scales = cache_scales(model, files, reader, locator)
    inventory = Inventory(model, files, locator, entries)
    inventory.check_floats()
    if stored and OUR_KEY not in stored:
        inventory.refuse_unknown()
    return Examination(model, files, locator, entries, inventory, scales)


def examine(folder: Path, trust: bool, variant: str | None = None, files: Files | None = None) -> Examination:
    """`files` stand in for those in the folder."""
    if stored := folders.quantization_config(folder):
        reader_for(stored)
        ExtConfig.from_dict(stored)
    files = files or Files(modelfiles.weight_files(folder, variant))
    model = folders.empty_model(folder, trust, files)
    return examine_files(model, files, get_model_conversion_mapping(model), stored)
