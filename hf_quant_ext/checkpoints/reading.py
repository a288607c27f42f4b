"""Matches a quantized checkpoint to a model, and checks every quantization tensor's header before any is loaded."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key, rename_source_key

from hf_quant_kernels import QuantizedWeight, Scheme

from ..formats import CheckpointError, Codec, UnsupportedCheckpoint
from ..formats.base import FLOATS, sibling_key
from ..model.embeddings import can_stand_alone, token_tables
from ..model.naming import parts_of, split, stacks_experts
from ..model.structure import CACHE_SCALES, Layer, find_layers
from .files import Files

_PER_EXPERT = re.compile(r"(?P<parent>.*)\.(?P<number>\d+)\.(?P<part>[^.]+)\.weight")
_WHOLE_EXPERT = re.compile(r"(?P<parent>.*)\.(?P<number>\d+)\.(?P<part>w13|w2)_weight")
# Where each of an expert's matrices goes: the first of these projections that the model has, and its place in it.
_PARTS = {
    **dict.fromkeys(("gate_proj", "w1"), (("gate_up_proj", 0),)),
    "w13": (("gate_up_proj", 0),),
    **dict.fromkeys(("up_proj", "w3"), (("gate_up_proj", 1), ("up_proj", 0))),
    **dict.fromkeys(("down_proj", "w2"), (("down_proj", 0),)),
}


@dataclass
class Entry:
    """One of the model's weights, and the stored matrices that make it."""

    key: str
    layer: Layer | None  # None: a parameter that we do not run packed, so it is expanded as it loads
    weight_keys: dict[tuple[int, int] | None, str] = field(
        default_factory=dict
    )  # by (expert, part), or None for the whole
    tensors: list[str] = field(default_factory=list)
    biases: list[str] = field(default_factory=list)  # those of `tensors` that hold each expert's bias
    shape: tuple[int, ...] = ()  # of one stored matrix
    scheme: Scheme = field(init=False)
    scale_dtype: torch.dtype = torch.float32

    def decode(self, reader: Codec, tensors: dict[str, Tensor]) -> QuantizedWeight:
        decoded = {}
        for place, weight_key in self.weight_keys.items():
            weight = decoded[place] = reader.decode(weight_key, tensors, self.scheme, self.shape)
            if fault := _fault_in(weight):
                raise CheckpointError(fault.format(weight_key.removesuffix(".weight")))
        if None in decoded:
            return decoded[None]
        assert self.layer is not None
        parts, count = range(parts_of(self.layer)), self.layer.shape[0]
        try:
            return QuantizedWeight.stack([QuantizedWeight.join([decoded[e, p] for p in parts]) for e in range(count)])
        except ValueError as error:
            raise UnsupportedCheckpoint(f"In {self.layer.name}, {error}") from None

    def stacked_biases(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """By the model's key."""
        return {f"{self.key}_bias": torch.stack([tensors[key] for key in self.biases])} if self.biases else {}


def _fault_in(weight: QuantizedWeight) -> str | None:
    """What is wrong with its values, with a place for its name."""
    for name, tensor in weight.tensors().items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            return f"the {name} of {{}} hold NaN or infinite values"
    block = weight.scheme.number_format.block_scale
    if block and weight.block_scales is not None and int(weight.block_scales.max()) > block.largest_code:
        return "the block scales of {} hold NaN or negative values"
    if weight.order is not None:
        columns = torch.arange(weight.in_features, device=weight.order.device)
        if (weight.order.sort().values != columns).any():
            return "the order of {} does not name each input once"
    return None


class Locator:
    """Follows transformers' renamings and converters from a stored key to the model's."""

    def __init__(self, model: PreTrainedModel, transforms: list[Any]) -> None:
        self.state, self.prefix = model.state_dict(), model.base_model_prefix
        self.renamings, self.converters = split(transforms)

    def renamed(self, key: str) -> str:
        return rename_source_key(key, self.renamings, [])[0]

    def in_model(self, key: str) -> str | None:
        key = rename_source_key(key, [], [], self.prefix, self.state)[0]
        return key if key in self.state else None

    def plain(self, key: str) -> str | None:
        return self.in_model(self.renamed(key)) or self.in_model(key)

    def converted(self, key: str) -> tuple[Any, str, int] | None:
        """The converter that takes `key`, the first key that it makes, and which of its sources `key` is."""
        renamed = self.renamed(key)
        for converter in self.converters:
            target, pattern = converter.rename_source_key(renamed)
            if pattern is not None and (found := self.in_model(target)):
                return converter, found, converter.source_patterns.index(pattern)
        return None

    def filled_by(self, key: str) -> list[str]:
        """The model's keys that a float tensor helps to fill."""
        if (converted := self.converted(key)) is None:
            return [self.plain(key) or key]
        converter, first, _ = converted
        return [first.replace(converter.target_patterns[0], target) for target in converter.target_patterns]

    def weight_key(self, weight_key: str, ours: bool) -> tuple[str, tuple[int, int] | None] | None:
        """The model's key for a quantized matrix, and its (expert, part) there."""
        expert = _PER_EXPERT.fullmatch(self.renamed(weight_key)) or _WHOLE_EXPERT.fullmatch(self.renamed(weight_key))
        # We store a weight as it sits in memory, so the converters have already been applied to it.
        if ours and (key := self.plain(weight_key)):
            return key, None
        if converted := self.converted(weight_key):
            converter, key, part = converted
            if not (expert and stacks_experts(converter)):
                raise UnsupportedCheckpoint(
                    f"transformers rearranges {weight_key} as it loads, which cannot be done to packed weights"
                )
            return key, (int(expert["number"]), part)
        if key := self.plain(weight_key):
            return key, None
        if expert is None:
            return None
        for projection, part in _PARTS.get(expert["part"], ()):
            if key := self.in_model(f"{expert['parent']}.{projection}"):
                return key, (int(expert["number"]), part)
        return None


def read_entries(
    model: PreTrainedModel, files: Files, reader: Codec, locator: Locator, section: dict[str, Any] | None
) -> list[Entry]:
    """`section` is our key in the checkpoint's config, if it has one."""
    layers = {layer.key: layer for layer in find_layers(model)}
    is_sharded = getattr(model.config, "distributed_config", None) is not None
    if section is not None and not is_sharded:
        layers |= {x.key: x for x in token_tables(model) if section.get("stored_once") or can_stand_alone(model, x)}
    entries: dict[str, Entry] = {}
    for weight_key in _quantized_keys(files, reader, locator):
        located = locator.weight_key(weight_key, section is not None)
        if located is not None and locator.state[located[0]].dim() >= 2:
            entries.setdefault(located[0], Entry(located[0], layers.get(located[0]))).weight_keys[located[1]] = (
                weight_key
            )
    if not entries:
        raise CheckpointError("config.json has a quantization_config, but no quantized tensor belongs to this model")
    for entry in entries.values():
        _describe(model, entry, files, reader)
    if reader.rotates:
        _refuse_rotated_floats(model, files, reader, locator, {key for x in entries.values() for key in x.tensors})
    return list(entries.values())


def _refuse_rotated_floats(
    model: PreTrainedModel, files: Files, reader: Codec, locator: Locator, taken: set[str]
) -> None:
    """Only a packed layer rotates its inputs, so a float one would run on the wrong ones."""
    for key, header in files.headers.items():
        if key in taken or not key.endswith(".weight") or len(header.shape) != 2:
            continue
        place = locator.filled_by(key)[0]
        if place in locator.state and not isinstance(model.get_submodule(place.rpartition(".")[0]), nn.Embedding):
            names = [name.removesuffix(".weight") for name in (key, place)]
            if reader.rotates_inputs_of(names):
                raise UnsupportedCheckpoint(f"{names[0]} is rotated, and we run a rotation only in a quantized layer")


def _quantized_keys(files: Files, reader: Codec, locator: Locator) -> list[str]:
    weight_keys = set()
    for key, header in files.headers.items():
        weight_key = reader.weight_key(key)
        if weight_key is not None and (weight_key == key or locator.plain(key) is None):
            weight_keys.add(weight_key)
        elif key.endswith(".weight") and len(header.shape) >= 2 and getattr(header.dtype, "itemsize", 1) == 1:
            weight_keys.add(key)  # codes whose scales are missing must not be read as plain numbers
    return sorted(weight_keys, key=dot_natural_key)


def _describe(model: PreTrainedModel, entry: Entry, files: Files, reader: Codec) -> None:
    layer, name = entry.layer, entry.key.removesuffix(".weight")
    entry.shape = layer.shape if layer else tuple(model.get_parameter(entry.key).shape)
    if None not in entry.weight_keys:
        is_whole = {bool(_WHOLE_EXPERT.fullmatch(weight_key)) for weight_key in entry.weight_keys.values()}
        if layer is None or not layer.is_experts or is_whole != {layer.is_interleaved}:
            raise UnsupportedCheckpoint(f"{name} is stored expert by expert, in a kind of module that we do not run")
        entry.shape = (layer.shape[1] // parts_of(layer), layer.shape[2])
        wanted = {(number, part) for number in range(layer.shape[0]) for part in range(parts_of(layer))}
        if odd := sorted(wanted ^ {place for place in entry.weight_keys if place}):
            raise CheckpointError(f"the quantized tensors of expert {odd[0][0]} of {name} are missing or surplus")
        if layer.is_interleaved and layer.slot.module.has_bias:
            entry.biases = [sibling_key(entry.weight_keys[number, 0], "bias") for number in range(layer.shape[0])]
            for key in entry.biases:
                if key not in files.headers or files.headers[key].shape != entry.shape[:1]:
                    raise CheckpointError(f"{key} is missing, or does not have the shape {list(entry.shape[:1])}")
            entry.tensors += entry.biases
    module = model.get_submodule(entry.key.rpartition(".")[0])
    classes = [type(module).__name__, "Embedding" if isinstance(module, nn.Embedding) else "Linear"]
    schemes = set()
    for weight_key in entry.weight_keys.values():
        scheme, keys = reader.examine(
            weight_key, [weight_key.removesuffix(".weight"), name], classes, entry.shape, files.peek
        )
        entry.tensors += keys
        stored_dtype = files.headers[reader.scales_key(weight_key)].dtype
        entry.scheme, entry.scale_dtype = scheme, stored_dtype if stored_dtype in FLOATS else torch.float32
        schemes.add(scheme)
    if len(schemes) > 1:
        raise UnsupportedCheckpoint(f"the experts of {name} have different schemes")


def cache_scales(
    model: PreTrainedModel, files: Files, reader: Codec, locator: Locator
) -> list[tuple[nn.Module, str, str]]:
    """The scales of an FP8 key-value cache: each one's attention module, its name there, and its stored key."""
    if not reader.kv_cache:
        return []
    tails = [reader.cache_scale_key("", name) for name in CACHE_SCALES]
    owners = {key.removesuffix(tail) for key in files.headers for tail in tails if key.endswith(tail)}
    if reader.declares_kv_cache:
        caching = {key.rpartition(".k_proj.")[0] for key in files.headers if ".k_proj." in key}
        siblings = {re.sub(r"\d+", "", owner) for owner in owners}
        owners |= {owner for owner in caching if not owners or re.sub(r"\d+", "", owner) in siblings}
    modules, found = dict(model.named_modules()), []
    for owner in sorted(owners):
        name, prefix = locator.renamed(f"{owner}.k_scale").removesuffix(".k_scale"), locator.prefix
        spellings = (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}."))
        if (module := next((modules[spelling] for spelling in spellings if spelling in modules), None)) is None:
            continue
        for part in CACHE_SCALES:
            scale = files.peek(key := reader.cache_scale_key(owner, part))
            if scale is None or scale.numel() != 1 or not scale.is_floating_point() or not 0 < float(scale) < torch.inf:
                raise CheckpointError(f"{key} is missing, or is not one positive number")
            found.append((module, part, key))
    return found
