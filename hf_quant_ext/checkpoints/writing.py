"""Turns a model into a checkpoint's tensors and `quantization_config`, from the state that it is in now."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize
from hf_quant_kernels.weight import PARAMETERS

from ..formats import CompressedCodec, Contents, HqqExtCodec, Mxfp4Codec, Writer
from ..formats.base import Matrix, sibling_key
from ..model.embeddings import embedding_sources, input_embedding, tie_flags
from ..model.naming import StoredNames, parts_of, split, used_transforms
from ..model.structure import ROUTER, Layer, cache_scale_owners, find_layers, kept_parts, output_head
from ..nn import Packed, QuantEmbedding
from ..utils import compat, workspace
from . import stock
from .inventory import draft_of


@dataclass
class Layout:
    """How a model will be stored."""

    writer: type[Writer]
    contents: Contents
    passed_over: str | None  # why not the format that was preferred
    shared_embedding: bool  # an embedding shares the head's packed weight
    untie: bool  # and so the saved config says that they are not tied


def choose_layout(model: PreTrainedModel, preferred: type[Writer]) -> Layout:
    """In the first format that can hold the model: the preferred one, the most widely read, or our own."""
    shared = "head" in embedding_sources(model)
    is_once = _is_stored_once(model)
    untie = shared and not is_once and _can_untie(model)
    layers, passed_over = _stored_layers(model), None
    for writer in (preferred, CompressedCodec, Mxfp4Codec, HqqExtCodec):
        contents = _contents(model, layers, writer.stacks_experts)
        of_format = writer.stock_misreads(contents)
        contents.stock_misreads = stock.misreads(model, layers, shared and not untie, of_format, writer.stacks_experts)
        refusal = writer.refusal(contents)
        if refusal is None:
            # No reader would take those experts in the format that was passed over.
            return Layout(
                writer, contents, None if writer is Mxfp4Codec else passed_over, shared and not is_once, untie
            )
        passed_over = passed_over or f"the {writer.name} format does not fit, as {refusal}"
    raise AssertionError("our own format holds everything")


def _is_stored_once(model: PreTrainedModel) -> bool:
    return model.hf_quantizer.facts.get("stored_once", False) and "head" in embedding_sources(model)


def _stored_layers(model: PreTrainedModel) -> list[Layer]:
    """A tied head that is stored once has the embedding's name, as it has in a float checkpoint."""
    layers, head = find_layers(model), output_head(model)
    if not _is_stored_once(model) or (table := input_embedding(model)) is None:
        return layers
    return [table if layer.slot.module is head else layer for layer in layers]


def refusal_for(model: PreTrainedModel, writer: type[Writer], schemes: dict[str, Scheme]) -> str | None:
    """Why the format could not hold the model, if its quantized layers had these schemes."""
    return writer.refusal(_contents(model, _stored_layers(model), writer.stacks_experts, schemes))


def _contents(
    model: PreTrainedModel, layers: list[Layer], stacked: bool, schemes: dict[str, Scheme] | None = None
) -> Contents:
    names, head, contents = StoredNames(used_transforms(model)), output_head(model), Contents()
    for layer in layers:
        if layer.is_experts and not stacked:
            spelled = [[name] for name in names.modules(layer)]
        else:
            spelled = [list(dict.fromkeys([names.key(layer.key).removesuffix(".weight"), layer.name]))]
        if (holder := layer.slot.holder) is None:
            contents.kept += spelled
            parents = [spelled[0][0].rsplit(".", 2)[0], layer.name.rpartition(".")[0]]
            contents.kept_experts += parents[stacked:] if layer.is_experts else []
            continue
        role = "expert" if layer.is_experts else "head" if layer.slot.module is head else "linear"
        role = "embedding" if layer.is_embedding else role
        rows = layer.shape[-2] // (parts_of(layer) if layer.is_experts else 1)
        scheme = schemes[layer.name] if schemes else holder.scheme
        contents.matrices += [Matrix(spelling, scheme, role, rows, layer.is_interleaved) for spelling in spelled]
    # Servers build linear layers for some things that are bare matrices here, such as routers.
    known = {layer.slot.module for layer in layers}
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.dim() == 2 and module not in known and not isinstance(module, nn.Embedding):
            contents.kept.append(list(dict.fromkeys([names.key(f"{name}.weight").removesuffix(".weight"), name])))
    carried = model.hf_quantizer.carried.matrices()
    contents.kept += [[name] for name in carried]
    towers = [name for name, reason in kept_parts(model).items() if reason != ROUTER]
    contents.kept_parts = _shortest_ends([*towers, *filter(None, map(draft_of, carried))], contents)
    contents.renamed_in_blocks = model.config.is_encoder_decoder
    if head is None and model.base_model is model and any(part.tie_word_embeddings for part in tie_flags(model.config)):
        contents.kept.append(["lm_head"])  # which it gets if it is opened as a language model
    contents.kv_cache = bool(cache_scale_owners(model))
    return contents


def _shortest_ends(parts: list[str], contents: Contents) -> list[str]:
    """Readers change the start of a name. A part that has a quantized layer in it gets no end at all."""
    quantized = "\n".join(f".{name}." for matrix in contents.matrices for name in matrix.names)
    ends = []
    for segments in (part.split(".") for part in dict.fromkeys(parts)):
        tails = [".".join(segments[-count:]) for count in range(1, len(segments) + 1)]
        ends += [tail for tail in tails if not tail.isdigit() and f".{tail}." not in quantized][:1]
    return list(dict.fromkeys(ends))


def _can_untie(model: PreTrainedModel) -> bool:
    """Whether turning `tie_word_embeddings` off frees the head and changes nothing else."""
    if len(model.all_tied_weights_keys) != 1:
        return False
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    for part in tie_flags(config):
        part.tie_word_embeddings = False
    return not any(part.tie_word_embeddings for part in tie_flags(type(config).from_dict(config.to_dict())))


def _loaded(model: PreTrainedModel, key: str, tensor: Tensor) -> Tensor:
    return load_offloaded_parameter(model, key) if tensor.is_meta else tensor


def _weight(model: PreTrainedModel, name: str, holder: Packed) -> QuantizedWeight:
    """With its values, even if it is offloaded."""
    tensors = holder.packed.tensors().items()
    return holder.packed.replace(**{f: _loaded(model, f"{name}.{PARAMETERS[f]}", t.detach()) for f, t in tensors})


def encode(model: PreTrainedModel, writer: type[Writer]) -> dict[str, Tensor]:
    """Every tensor of the checkpoint, under its stored name."""
    tensors = floats(model, expands_shared=not _is_stored_once(model)) | model.hf_quantizer.carried.floats(model.dtype)
    names = StoredNames(used_transforms(model))
    for layer, parts in stored_weights(model, writer.stacks_experts):
        encoded = {key: tensor for weight_key, part in parts for key, tensor in writer.encode(weight_key, part).items()}
        if layer.is_interleaved and layer.slot.module.has_bias and not writer.stacks_experts:
            biases = zip(names.expert_keys(layer), tensors.pop(names.key(f"{layer.key}_bias")), strict=True)
            encoded |= {sibling_key(weight_key, "bias"): bias.clone() for weight_key, bias in biases}
        tensors.update(workspace.current().spill(f"stored.{layer.name}", encoded))
    return tensors


def stored_weights(
    model: PreTrainedModel, stacked: bool
) -> Iterator[tuple[Layer, Iterator[tuple[str, QuantizedWeight]]]]:
    """Each quantized layer, with the matrices that are stored for it and their weight keys."""
    names = StoredNames(used_transforms(model))
    for layer in _stored_layers(model):
        if (holder := layer.slot.holder) is not None:
            yield layer, _parts(layer, _weight(model, layer.name, holder), names, stacked)


def _parts(
    layer: Layer, weight: QuantizedWeight, names: StoredNames, stacked: bool
) -> Iterator[tuple[str, QuantizedWeight]]:
    if stacked or not layer.is_experts:
        yield names.key(layer.key), weight
        return
    parts, rows = parts_of(layer), layer.shape[1] // parts_of(layer)
    for place, weight_key in enumerate(names.expert_keys(layer)):
        number, part = divmod(place, parts)
        yield weight_key, weight.expert(number).part(0, part * rows, (part + 1) * rows)


def floats(model: PreTrainedModel, leaving_out: Collection[str] = (), expands_shared: bool = True) -> dict[str, Tensor]:
    """The model's tensors that are not packed, under their stored names, and an embedding that shares the head's."""
    state, quantized = model.state_dict(), []
    expanded: dict[int, Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Packed):
            for parameter in PARAMETERS.values():
                state.pop(f"{name}.{parameter}", None)
            if expands_shared and isinstance(module, QuantEmbedding) and module.source == "head":
                if id(module.packed.codes) not in expanded:
                    expanded[id(module.packed.codes)] = dequantize(_weight(model, name, module), module.dtype)
                state[f"{name}.weight"] = expanded[id(module.packed.codes)]
            else:
                quantized.append(f"{name}.weight")
    for key in (*(getattr(model, compat.IGNORED_ON_SAVE) or ()), *leaving_out):
        state.pop(key, None)
    state = {
        key: _loaded(model, key, tensor) for key, tensor in remove_tied_weights_from_state_dict(state, model).items()
    }
    # A tensor that transformers would merge with a packed one, as k with q and v, cannot be merged, and keeps its name.
    transforms = used_transforms(model)
    mergers = [converter.reverse_transform() for converter in split(transforms)[1]]
    merged = {found for merger in mergers for key in quantized if (found := _merged_into(merger, key))}
    alone = [key for key in state if merged and any(_merged_into(merger, key) in merged for merger in mergers)]
    names = StoredNames(transforms)
    unmerged = {names.key(key): state.pop(key) for key in alone}
    return (revert_weight_conversion(model, state) if transforms else state) | unmerged


def _merged_into(merger: Any, key: str) -> str | None:
    target, pattern = merger.rename_source_key(key)
    return None if pattern is None else target
