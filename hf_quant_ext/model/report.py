"""What has been quantized in a model, and how."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_quant_kernels import BackendError, Scheme, choose

from ..formats.section import describe_source
from ..nn import Packed
from ..utils.messages import family, format_names, printable, size
from ..utils.tables import format_table
from .embeddings import embedding_sources
from .structure import HEAD, Layer, find_layers, kept_parts, output_head


@dataclass(frozen=True)
class LayerSummary:
    name: str
    shape: tuple[int, ...]
    bytes: int
    scheme: Scheme | None  # None for a layer in floating point
    kernel: str | None
    reason: str | None  # why it is in floating point, or why a faster kernel was passed over


@dataclass(frozen=True)
class Summary:
    """Prints as a table in which layers that differ only in their index share a line."""

    layers: list[LayerSummary]
    total_bytes: int
    notes: list[str]

    @property
    def quantized_bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers if layer.scheme)

    @property
    def bits_per_weight(self) -> float:
        """Over the quantized layers, scales and zeros included."""
        weights = sum(math.prod(layer.shape) for layer in self.layers if layer.scheme)
        return 8 * self.quantized_bytes / weights if weights else 0.0

    def grouped(self) -> dict[str, list[str]]:
        """Layer names by scheme, and then by the reason for a skip."""
        groups: dict[str, list[str]] = {}
        for layer in sorted(self.layers, key=lambda layer: layer.scheme is None):
            groups.setdefault(str(layer.scheme or f"floating point ({layer.reason})"), []).append(layer.name)
        return groups

    def __str__(self) -> str:
        rows = [
            (
                row.name,
                str(count),
                size(row.bytes),
                str(row.scheme or "floating point"),
                row.kernel or "",
                row.reason or "",
            )
            for row, count in families(self.layers)
        ]
        table = format_table(rows, ("layer", "count", "size", "scheme", "kernel", ""))
        packed = f"{size(self.quantized_bytes)} at {self.bits_per_weight:.2f} bits a weight"
        total = f"{size(self.total_bytes)} in all, of which quantized layers are {packed}."
        return printable("\n".join([table, total, *self.notes]))

    __repr__ = __str__


def families(layers: list[LayerSummary]) -> list[tuple[LayerSummary, int]]:
    """One row and a count for layers that differ only in their index. The row has the bytes of them all."""
    alike: dict[Any, list[LayerSummary]] = {}
    for layer in layers:
        alike.setdefault((family(layer.name), layer.scheme, layer.kernel, layer.reason), []).append(layer)
    return [
        (replace(same[0], name=key[0] if same[1:] else same[0].name, bytes=sum(x.bytes for x in same)), len(same))
        for key, same in alike.items()
    ]


def _packed_row(layer: Layer, holder: Packed) -> LayerSummary:
    weight = holder.packed
    kernel: str | None = "offloaded"
    reason = None
    if layer.is_embedding and not weight.codes.is_meta:
        kernel = "lookup"
    elif not weight.codes.is_meta:
        try:
            choice = choose(holder.backend, holder.scheme, weight.in_features, holder.dtype, weight.codes.device)
            kernel, reason = choice.kernel.name, choice.reason
        except BackendError as error:
            kernel, reason = None, str(error)
    return LayerSummary(layer.name, layer.shape, weight.nbytes, holder.scheme, kernel, reason)


def summarize(model: PreTrainedModel) -> Summary:
    quantizer = getattr(model, "hf_quantizer", None)
    facts = getattr(quantizer, "facts", {})
    reasons = {name: reason for reason, names in facts.get("kept", {}).items() for name in names}
    otherwise = "changed since it was quantized" if "kept" in facts else "not quantized in its checkpoint"
    rows, layers = [], find_layers(model)
    for layer in layers:
        if (holder := layer.slot.holder) is not None:
            rows.append(_packed_row(layer, holder))
            continue
        reason = HEAD if layer.slot.module is output_head(model) else otherwise if quantizer else "not quantized"
        reason = "adapter" if "lora_" in layer.name else reasons.get(layer.name.removesuffix(".base_layer"), reason)
        rows.append(LayerSummary(layer.name, layer.shape, model.get_parameter(layer.key).nbytes, None, None, reason))
    parts, known = kept_parts(model), {layer.slot.module for layer in layers}
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.dim() >= 2 and module not in known:
            reason = "embedding" if isinstance(module, nn.Embedding) else parts.get(name, "not a linear layer")
            rows.append(LayerSummary(name, tuple(weight.shape), weight.nbytes, None, None, reason))
    notes = [f"Its source was {describe_source(facts['source'])}."] if "source" in facts else []
    if "calibration" in facts:
        notes += [f"Calibrated on {facts['calibration']['tokens']} tokens.", *facts["calibration"]["notes"]]
    if "uncalibrated" in facts:
        notes.append(f'Quantized without calibration, as with effort="fast", because {facts["uncalibrated"]}.')
    if (carried := getattr(quantizer, "carried", None)) and carried.tensors:
        names = format_names(carried.tensors)
        notes.append(f"transformers does not load these, and they are saved without being quantized: {names}.")
    if "head" in embedding_sources(model):
        notes.append("The embedding shares the head's packed weight.")
    return Summary(rows, model.get_memory_footprint(), notes)


def summarize_holder(module: nn.Module, parts: dict[str, PreTrainedModel]) -> Summary:
    """For a module that is no model itself. `parts` are the models in it, by the prefix of their layers' names."""
    rows, notes = [], []
    for prefix, part in parts.items():
        report = summarize(part)
        rows += [replace(row, name=prefix + row.name) for row in report.layers]
        notes += report.notes
    for layer in find_layers(module):
        if layer.name.startswith(tuple(parts)):
            continue
        if (holder := layer.slot.holder) is not None:
            rows.append(_packed_row(layer, holder))
        else:
            weight = getattr(layer.slot.module, layer.slot.attribute)
            rows.append(LayerSummary(layer.name, layer.shape, weight.nbytes, None, None, "not quantized"))
    return Summary(rows, sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers())), notes)
