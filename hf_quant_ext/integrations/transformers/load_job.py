"""Loads a quantized checkpoint into packed modules."""

import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter

from hf_quant_kernels import QuantizedWeight, dequantize

from ...checkpoints.files import Files
from ...checkpoints.inventory import Carried, Inventory
from ...checkpoints.reading import Entry, Locator, cache_scales, read_entries
from ...checkpoints.writing import tie_flags
from ...config import ExtConfig
from ...formats import OUR_KEY, CheckpointError, Codec, reader_for
from ...formats.section import MEASUREMENTS
from ...model.backends import check_backends, check_schemes
from ...model.structure import CACHE_SCALES, Layer, cache_scale_owners, output_head
from ...nn import make_packed
from ...nn.packed import PARAMETERS
from ...utils import compat
from ...utils.messages import format_names, warn
from . import parallel
from .placement import account_for, share_own_embedding, share_with_embeddings

_FACTS = ("kept", "calibration", "uncalibrated", "adapter", "changed_in_memory", "folded_before", *MEASUREMENTS)


def named_tensors(layer: Layer, weight: QuantizedWeight) -> dict[str, Tensor]:
    return {f"{layer.name}.{PARAMETERS[field]}": tensor for field, tensor in weight.tensors().items()}


def wanted_dtypes(model: PreTrainedModel, usual: torch.dtype | None = None) -> dict[str, torch.dtype]:
    """For each float parameter: `usual` or else its own, but for those that the model keeps in float32."""
    parameters = model.named_parameters(remove_duplicate=False)
    dtypes = {key: usual or p.dtype for key, p in parameters if p.is_floating_point()}
    for pattern, dtype in getattr(model, compat.DTYPE_PLAN)(model.config.dtype).items():
        dtypes.update({key: dtype for key in dtypes if re.search(pattern.replace("*", ".*"), key)})
    return dtypes


class _AsStored(ConversionOps):
    hf_quantizer = True  # tells transformers not to cast this operation's inputs

    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return input_dict


class _Decoder(WeightConverter):
    """Takes every quantized tensor by its exact name. transformers makes one copy for each weight that it fills."""

    def __init__(self, job: "LoadJob") -> None:
        super().__init__("quantized", "quantized", [_AsStored()])
        self.job = job

    def __deepcopy__(self, memo: Any) -> "_Decoder":
        clone = object.__new__(_Decoder)
        for name in (*WeightConverter.__slots__, *WeightConverter.__base__.__slots__, "job"):
            object.__setattr__(clone, name, getattr(self, name))
        clone.collected_tensors = {}
        return clone

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self.job.targets.get(source_key)
        return (source_key, None) if target is None else (target, self.source_patterns[0])

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        self.collected_tensors[source_key] = [future]

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        return self.job.decode(layer_name, {key: found[0] for key, found in self.materialize_tensors().items()})


class LoadJob:
    def __init__(
        self, model: PreTrainedModel, config: ExtConfig, paths: list[str] | None, device_map: Any = None
    ) -> None:
        if config.stored is None or not paths:
            raise CheckpointError(
                "A quantized model loads from the files of a saved checkpoint, not from a state dict."
            )
        self.model, self.config, self.files, self.device_map = model, config, Files(paths), device_map
        self.stored, self.carried = config.stored, Carried()
        self.reader: Codec = reader_for(config.stored)
        self.section = config.stored.get(OUR_KEY, {})
        self.targets: dict[str, str] = {}  # each stored key, once renamed, to the first key that it fills
        self.entries: dict[str, Entry] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self.shards = parallel.Shards()
        self.unplaced_scales: list[tuple[nn.Module, str, Tensor]] = []

    def begin(self, transforms: list[Any]) -> list[Any]:
        model, locator = self.model, Locator(self.model, transforms)
        entries = read_entries(model, self.files, self.reader, locator, ours=bool(self.section))
        inventory = account_for(Inventory(model, self.files, locator, entries))
        if not self.section:
            inventory.refuse_unknown()
        self.carried = inventory.carried(self.stored)
        self.dtypes = wanted_dtypes(model)
        for module, name, key in cache_scales(model, self.files, self.reader, locator):
            scale = self.files.mapped(key)
            if key.endswith(f"_proj.{name}"):  # transformers finds no place for it
                self.unplaced_scales.append((module, name, scale.reshape(1)))
            else:
                module.register_parameter(name, nn.Parameter(torch.empty_like(scale, device="meta"), False))
        self.shards = parallel.plan_shards(model, entries)
        for entry in entries:
            target = entry.key if entry.layer is None else self._swap(entry, entry.layer)
            self.entries[target] = entry
            self.targets.update(dict.fromkeys(map(locator.renamed, entry.tensors), target))
        if expanded := [entry.key for entry in entries if entry.layer is None]:
            warn(f"These quantized weights are not linear layers here, so they are expanded: {format_names(expanded)}.")
        if isinstance(self.device_map, dict):
            self.accept(self.device_map)
        return [_Decoder(self), *transforms]

    def accept(self, device_map: dict[str, Any]) -> None:
        """Called with the final map, before any weight is read."""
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
            share_own_embedding(model, layer)
        return f"{layer.name}.{PARAMETERS['codes']}"

    def decode(self, target: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        entry = self.entries[target]
        weight = entry.decode(self.reader, tensors)
        if entry.layer is None:
            return {target: dequantize(weight, self.model.get_parameter(target).dtype)}
        weight = self.shards.cut(entry.layer, weight)
        weight = weight.map(lambda tensor: tensor.to(entry.scale_dtype) if tensor.is_floating_point() else tensor)
        biases = {f"{entry.key}_bias": torch.stack([tensors[key] for key in entry.biases])} if entry.biases else {}
        return named_tensors(entry.layer, weight) | biases

    def finish(self) -> dict[str, Any]:
        model, head = self.model, output_head(self.model)
        for key, parameter in model.named_parameters():
            if parameter.dtype != self.dtypes.get(key, parameter.dtype):
                parameter.data = parameter.data.to(
                    self.dtypes[key]
                )  # transformers 5.17 casts no tensor that it renames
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
        self.shards.connect(model)
        check_backends(model)
        return {name: self.section[name] for name in _FACTS if name in self.section}
