"""Loads a quantized checkpoint into packed modules."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_kernels import QuantizedWeight, dequantize
from hf_quant_kernels.weight import PARAMETERS

from ...checkpoints.examination import examine_files
from ...checkpoints.files import Files
from ...checkpoints.reading import Entry
from ...config import ExtConfig
from ...formats import OUR_KEY, CheckpointError, reader_for
from ...formats.section import MEASUREMENTS
from ...model.backends import check_backends, check_schemes
from ...model.embeddings import can_stand_alone, give_to_head, share_own_embedding, share_with_embeddings, tie_flags
from ...model.structure import CACHE_SCALES, Layer, cache_scale_owners, output_head, wanted_dtypes
from ...nn import make_packed
from ...utils import workspace
from ...utils.messages import format_names, warn
from . import parallel
from .interception import Interceptor

_RECORDED = (
    "kept",
    "calibration",
    "uncalibrated",
    "adapter",
    "changed_in_memory",
    "folded_before",
    "source",
    *MEASUREMENTS,
)


class PackedLoad:
    def __init__(self, model: PreTrainedModel, config: ExtConfig, paths: list[str], transforms: list[Any]) -> None:
        if config.stored is None or not paths:
            raise CheckpointError("A quantized model loads from a saved checkpoint's files, not from a state dict.")
        targets: dict[str, str] = {}
        self.model, self.config, self.transforms = model, config, [Interceptor(targets, self._decode), *transforms]
        self._is_stored_once = False
        self.reader, self.section = reader_for(config.stored), config.stored.get(OUR_KEY, {})
        _, files, locator, entries, inventory, cache_scales = examine_files(
            model, Files(paths), transforms, config.stored
        )
        inventory.check_complete()
        self.carried, self.dtypes = inventory.carried(config.stored), wanted_dtypes(model)
        self.unplaced_scales: list[tuple[nn.Module, str, Tensor]] = []
        for module, name, key in cache_scales:
            scale = files.mapped(key)
            if key.endswith(f"_proj.{name}"):  # transformers finds no place for it
                self.unplaced_scales.append((module, name, scale.reshape(1)))
            else:
                module.register_parameter(name, nn.Parameter(torch.empty_like(scale, device="meta"), False))
        self.entries: dict[str, Entry] = {}
        self.shards = parallel.plan_shards(model, entries)
        for entry in entries:
            target = entry.key if entry.layer is None else self._swap(entry, entry.layer)
            self.entries[target] = entry
            targets.update(dict.fromkeys(map(locator.renamed, entry.tensors), target))
        if expanded := [entry.key for entry in entries if entry.layer is None]:
            warn(f"These quantized weights are not linear layers here, so they are expanded: {format_names(expanded)}.")

    def plan(self, device_map: dict[str, Any]) -> None:
        check_schemes({entry.key: entry.scheme for entry in self.entries.values()}, device_map)

    def _swap(self, entry: Entry, layer: Layer) -> str:
        model = self.model
        dtype = self.dtypes.pop(layer.key)
        if layer.is_embedding or (layer.slot.module is output_head(model) and self.section.get("shared_embedding")):
            entry.scale_dtype = dtype  # `model.dtype` is read from the first float parameter, which these will be
        shape = self.shards.shape(layer)
        holder = make_packed(
            layer.slot, QuantizedWeight.empty(shape, entry.scheme, entry.scale_dtype), dtype, self.config.backend
        )
        vars(holder)["loading"] = True
        model.all_tied_weights_keys.pop(layer.key, None)
        if layer.is_embedding:
            self._is_stored_once |= not can_stand_alone(model, layer)
            share_own_embedding(model, layer)
        return f"{layer.name}.{PARAMETERS['codes']}"

    def _decode(self, target: str, read: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        entry, tensors = self.entries[target], read()
        weight = entry.decode(self.reader, tensors)
        if entry.layer is None:
            return {target: dequantize(weight, self.model.get_parameter(target).dtype)}
        weight = self.shards.cut(entry.layer, weight)
        weight = weight.map(lambda tensor: tensor.to(entry.scale_dtype) if tensor.is_floating_point() else tensor)
        decoded, stored = entry.layer.named_tensors(weight), set(map(Tensor.data_ptr, tensors.values()))
        # What a format stores in another layout is a copy, and would add up to the size of the model.
        if copies := {key: tensor for key, tensor in decoded.items() if tensor.data_ptr() not in stored}:
            decoded |= workspace.current().spill(f"loaded.{target}", copies)
        return decoded | entry.stacked_biases(tensors)

    def finish(self) -> dict[str, Any]:
        model, head = self.model, output_head(self.model)
        for key, parameter in model.named_parameters():
            if parameter.dtype != self.dtypes.get(key, parameter.dtype):
                # transformers 5.17 casts no tensor that it renames.
                parameter.data = parameter.data.to(self.dtypes[key])
        for module, name, scale in self.unplaced_scales:
            device = next((p.device for p in module.parameters() if not p.is_meta), scale.device)
            module.register_parameter(name, nn.Parameter(scale.to(device, copy=True)))
        for module, name in itertools.product(cache_scale_owners(model), CACHE_SCALES):
            getattr(module, name).requires_grad_(False)
        # Without its head, the model has the head's values in its embedding alone.
        if self.section.get("shared_embedding") and (
            not hasattr(head, "packed") or share_with_embeddings(model, model.get_input_embeddings().weight)
        ):
            for config in tie_flags(model.config):
                config.tie_word_embeddings = True
        if self._is_stored_once:
            give_to_head(model)
        self.shards.connect(model)
        check_backends(model)
        facts = {name: self.section[name] for name in _RECORDED if name in self.section}
        return facts | ({"stored_once": True} if self._is_stored_once else {})
