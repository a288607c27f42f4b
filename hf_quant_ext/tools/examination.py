"""The loader's own checks, run on an empty model against a folder's headers."""

from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from ..checkpoints import modelfiles
from ..checkpoints.files import Files
from ..checkpoints.inventory import Inventory
from ..checkpoints.reading import Entry, Locator, cache_scales, read_entries
from ..config import ExtConfig
from ..formats import OUR_KEY, CheckpointError, reader_for
from ..utils import compat
from ..utils.messages import format_names, warn
from . import folders


class Examination(NamedTuple):
    model: PreTrainedModel  # empty, and in floating point
    files: Files
    locator: Locator
    entries: list[Entry]
    inventory: Inventory

    def refuse_damage(self) -> None:
        if damage := self.inventory.damage():
            raise CheckpointError(". ".join(damage[:3]))

    def leave_out_absent(self, loaded: PreTrainedModel) -> None:
        """Keeps what transformers has filled with random numbers out of a save."""
        if absent := self.inventory.absent():
            setattr(loaded, compat.IGNORED_ON_SAVE, {*(getattr(loaded, compat.IGNORED_ON_SAVE) or ()), *absent})
            warn(f"The source has no {format_names(absent)}, so the output has none.")


def examine(folder: Path, trust: bool, variant: str | None = None, files: Files | None = None) -> Examination:
    """Raises CheckpointError for what the loader would refuse. `files` stand in for those in the folder."""
    config = folders.quantization_config(folder)
    reader = reader_for(config) if config else None
    files = files or Files(modelfiles.weight_files(folder, variant))
    model = folders.empty_model(folder, trust, files)
    locator, entries = Locator(model, get_model_conversion_mapping(model)), []
    if config and reader:
        ExtConfig.from_dict(config)
        entries = read_entries(model, files, reader, locator, OUR_KEY in config)
    inventory = Inventory(model, files, locator, entries)
    inventory.check_floats()
    if config and OUR_KEY not in config:
        inventory.refuse_unknown()
    if config and reader:
        cache_scales(model, files, reader, locator)
    return Examination(model, files, locator, entries, inventory)
