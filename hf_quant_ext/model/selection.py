"""Which of a model's layers are quantized, and how."""

from dataclasses import dataclass, field
from typing import Any

from hf_quant_kernels import Scheme

from .structure import Layer


@dataclass
class Selection:
    layers: list[Layer]
    schemes: dict[str, Scheme] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)  # each layer's overrides
    head: Layer | None = None  # if it is to be quantized
    embeddings: list[Layer] = field(default_factory=list)  # likewise, each by itself
    is_stored_once: bool = False  # the head, and the embedding that is tied to it

    def chosen(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.name in self.schemes]

    @property
    def tables(self) -> list[Layer]:
        return [*self.embeddings, *([self.head] if self.head else [])]

    def skip(self, layer: Layer, reason: str) -> None:
        self.schemes.pop(layer.name, None)
        self.reasons[layer.name] = reason
        self.head = None if layer is self.head else self.head
        self.embeddings = [table for table in self.embeddings if table is not layer]

    def skips_by_reason(self) -> dict[str, list[str]]:
        grouped: dict[str, list[str]] = {}
        for name, reason in self.reasons.items():
            grouped.setdefault(reason, []).append(name)
        return grouped
