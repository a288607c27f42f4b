"""Tensor parallelism for packed layers. They leave transformers' plan, and are cut as they load."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_kernels import QuantizedWeight

from ...checkpoints.reading import Entry
from ...formats import UnsupportedCheckpoint
from ...model.structure import Layer

# The dimension that each style splits. Layers that gather their output or split their input stay whole.
_DIMENSIONS = {"colwise": 0, "rowwise": 1}


@dataclass
class Shards:
    rank: int = 0
    ranks: int = 1
    dimensions: dict[Layer, int] = field(default_factory=dict)

    def shape(self, layer: Layer) -> tuple[int, ...]:
        cut = self.dimensions.get(layer)
        return tuple(size // self.ranks if dim == cut else size for dim, size in enumerate(layer.shape))

    def cut(self, layer: Layer, weight: QuantizedWeight) -> QuantizedWeight:
        if (dim := self.dimensions.get(layer)) is None:
            return weight
        size = layer.shape[dim] // self.ranks
        return weight.part(dim, self.rank * size, (self.rank + 1) * size).map(Tensor.clone)

    def connect(self, model: PreTrainedModel) -> None:
        for layer, dim in self.dimensions.items():
            module = layer.slot.module
            if module.bias is not None and dim == 0:
                module.bias.data = module.bias.data.chunk(self.ranks)[self.rank].clone()
            elif module.bias is not None and self.rank:
                module.bias = None  # the sum over ranks counts it once
            if dim == 1:
                module.register_forward_hook(_sum_over_ranks)


def _sum_over_ranks(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    if output.requires_grad:
        raise RuntimeError("Quantized layers under tensor parallelism run inference only. Use torch.no_grad().")
    dist.all_reduce(output)
    return output


def _pattern(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def plan_shards(model: PreTrainedModel, entries: list[Entry]) -> Shards:
    settings = getattr(model.config, "distributed_config", None)
    if settings is None:
        return Shards()
    shards, plan = Shards(dist.get_rank(), dist.get_world_size()), model.tp_plan
    if settings.tp_size not in (None, shards.ranks) or isinstance(settings.tp_plan, dict):
        raise UnsupportedCheckpoint('Quantized models support only tp_plan="auto" over all ranks.')
    packed = {entry.layer.name: entry for entry in entries if entry.layer is not None}
    for name, module in model.named_modules():
        if name not in packed and hasattr(module, "in_features") and _pattern(name) in map(_pattern, packed):
            raise UnsupportedCheckpoint(
                f"Tensor parallelism needs {name} quantized, as the same layer in other blocks is."
            )
    for name, entry in packed.items():
        assert entry.layer is not None
        layer, style = entry.layer, plan.get(_pattern(name), "").removeprefix("unit_")
        if layer.is_experts or style not in _DIMENSIONS:
            continue
        dim, scheme = _DIMENSIONS[style], entry.scheme
        unit = math.lcm(scheme.group_size or 1, scheme.rotation or 1) if dim else scheme.row_unit
        if scheme.axis == 0 or layer.shape[dim] % (shards.ranks * unit):
            raise UnsupportedCheckpoint(
                f"{name} ({entry.scheme}) cannot be split among {shards.ranks} ranks without cutting a group."
            )
        shards.dimensions[layer] = dim
    heads = getattr(model.config.get_text_config(), "num_key_value_heads", None) or shards.ranks
    if heads % shards.ranks:
        raise UnsupportedCheckpoint(f"{shards.ranks} ranks cannot share this model's {heads} key-value heads.")
    # Experts stay whole on every rank, so their module and its router leave the plan too.
    whole = tuple(
        _pattern(name.rpartition(".")[0]) for name, entry in packed.items() if entry.layer and entry.layer.is_experts
    )
    for key in [key for key in plan if key in map(_pattern, packed) or key.startswith(whole)]:
        del plan[key]
    return shards
