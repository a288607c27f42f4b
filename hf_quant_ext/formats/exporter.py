"""A container that is not a transformers folder, such as GGUF, is written by an exporter. None ships yet."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hf_quant_kernels import QuantizedWeight


class Export(NamedTuple):
    config: dict[str, Any]  # the model's config.json
    weights: dict[str, Tensor | QuantizedWeight]  # by their keys in a float checkpoint, with experts stacked
    source: Path  # the folder with the tokenizer


class Exporter(Protocol):
    def write(self, export: Export, folder: Path) -> None:
        """Fills an empty folder with the same values, or raises `UnsupportedCheckpoint` with the reason."""


# By the name that `convert` takes.
EXPORTERS: dict[str, Exporter] = {}
