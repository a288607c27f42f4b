"""What the exporters share."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_kernels import QuantizedWeight
from hf_quant_kernels.weight import PARAMETERS

from ..formats import OUR_KEY
from ..nn import Packed

Weight = Tensor | QuantizedWeight


class Rounding:
    """How far a conversion has moved each layer's values."""

    def __init__(self) -> None:
        self._errors: dict[str, float] = {}
        self._total = 0.0

    def add(self, name: str, before: Tensor, after: Tensor) -> None:
        self._errors[name] = self._errors.get(name, 0.0) + float((after - before).square().sum())
        self._total += float(before.square().sum())

    @property
    def layers(self) -> list[str]:
        return [name for name, error in self._errors.items() if error]

    @property
    def error(self) -> float:
        return math.sqrt(sum(self._errors.values()) / max(self._total, 1e-300))


class Exporter:
    """Made before any work, from a model without weights. That raises `UnsupportedCheckpoint` for what cannot go."""

    suffix: ClassVar[str | None] = None  # of the one file that it writes; None: it writes a folder

    def write(self, model: PreTrainedModel, path: Path, name: str, requantize: bool) -> Rounding:
        """`path` is the new file, or an empty folder. `name` is the model's, for people to read."""
        raise NotImplementedError


def named_weights(root: nn.Module) -> Iterator[tuple[str, Weight]]:
    """By their keys in the float model. A packed one is [N, K] or [E, N, K]."""
    for name, module in root.named_modules():
        if isinstance(module, Packed):
            yield (
                f"{name}.weight".lstrip(".") if hasattr(module, "float_class") else name,
                module.packed.map(Tensor.detach),
            )
        for attribute, parameter in module.named_parameters(recurse=False):
            if not (isinstance(module, Packed) and attribute in PARAMETERS.values()):
                yield f"{name}.{attribute}".lstrip("."), parameter.detach()


def is_tied(model: PreTrainedModel) -> bool:
    """Whether the head and the embedding have one weight, packed or not."""
    stored = getattr(model.config, "quantization_config", None)
    if isinstance(stored, dict) and stored.get(OUR_KEY, {}).get("shared_embedding"):
        return True  # an empty model's, which a load will tie
    head, embedding = (set(part.parameters()) for part in (model.get_output_embeddings(), model.get_input_embeddings()))
    return embedding <= head


def matrices(weight: QuantizedWeight) -> list[QuantizedWeight]:
    return [weight] if weight.codes.dim() == 2 else [weight.expert(number) for number in range(weight.shape[0])]


def gate_and_up(weight: Weight) -> list[Weight]:
    """The two halves of each expert's rows."""
    if isinstance(weight, Tensor):
        return list(weight.chunk(2, 1))
    rows = weight.shape[1] // 2
    return [QuantizedWeight.stack([x.part(0, start, start + rows) for x in matrices(weight)]) for start in (0, rows)]
