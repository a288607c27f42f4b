"""The input embedding, which may be packed by itself, or share the head's packed weight."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_quant_kernels.weight import PARAMETERS

from ..nn import QuantEmbedding, Slot, make_packed
from ..utils.messages import warn
from .structure import Layer, output_head, tied_weights


def input_embedding(model: PreTrainedModel) -> Layer | None:
    """If it is a plain table. With `max_norm`, a lookup writes to the weight."""
    try:
        module = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    if not isinstance(module, nn.Embedding) or module.max_norm is not None:
        return None
    key = next(f"{name}.weight" for name, other in model.named_modules() if other is module)
    name = model.all_tied_weights_keys.get(key, key).removesuffix(".weight")
    first = model.get_submodule(name)
    return Layer(name, Slot(first), tuple(module.weight.shape)) if isinstance(first, nn.Embedding) else None


def token_tables(model: PreTrainedModel) -> list[Layer]:
    """The input embedding, and any large table that has a vocabulary of its own, as Gemma's per-layer one does."""
    if (first := input_embedding(model)) is None:
        return []
    settings, ties = vars(model.config.get_text_config()), model.all_tied_weights_keys
    sizes = [size for name, size in settings.items() if name.startswith("vocab_size_")]
    plain = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Embedding) and m.max_norm is None]
    others = [Layer(name, Slot(module), tuple(module.weight.shape)) for name, module in plain if name != first.name]
    return [first, *(x for x in others if x.shape[0] in sizes and x.key not in (*ties, *ties.values()))]


def tied_to(model: PreTrainedModel, layer: Layer) -> dict[str, nn.Module]:
    """The other modules that have its weight, such as the head, or an encoder's and a decoder's embeddings."""
    names = [key.removesuffix(".weight") for key, source in model.all_tied_weights_keys.items() if source == layer.key]
    return {name: model.get_submodule(name) for name in names}


def can_stand_alone(model: PreTrainedModel, layer: Layer) -> bool:
    return all(isinstance(module, nn.Embedding) for module in tied_to(model, layer).values())


def embedding_sources(model: nn.Module) -> set[str]:
    return {module.source for module in model.modules() if isinstance(module, QuantEmbedding)}


def tie_flags(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The configs that say whether the head is tied."""
    configs = {id(part): part for part in (config, config.get_text_config(decoder=True))}.values()
    return [part for part in configs if hasattr(part, "tie_word_embeddings")]


def share_with_embeddings(model: PreTrainedModel, tied: Tensor) -> bool:
    """Give the packed head's tensors to each embedding whose weight is `tied`. False if they cannot take them."""
    head: Any = output_head(model)
    modules = {name: m for name, m in model.named_modules() if m._parameters.get("weight") is tied}
    plain = all(isinstance(m, nn.Embedding) and m.max_norm is None for m in modules.values())
    if not plain or tied.is_meta or tied.device != head.packed.codes.device or tied.shape != head.float_shape:
        warn("The embedding cannot share the quantized head's weight here, so it stays in floating point, untied.")
        return False
    for module in modules.values():
        make_packed(Slot(module), head.packed, head.dtype, head.backend)
    head_name = next(name for name, module in model.named_modules() if module is head)
    first = next(iter(modules))
    model.all_tied_weights_keys[f"{head_name}.weight"] = model.all_tied_weights_keys.get(
        f"{first}.weight", f"{first}.weight"
    )
    return True


def share_own_embedding(model: PreTrainedModel, layer: Layer) -> None:
    """For an embedding that has just been packed by itself. Those that were tied to it share its tensors."""
    first = layer.slot.module
    first.source = "own"
    for name, module in tied_to(model, layer).items():
        make_packed(Slot(module), first.packed, first.dtype, first.backend)
        vars(module).update(source="embedding", loading=first.loading)
        del model.all_tied_weights_keys[f"{name}.weight"]
        for field in first.packed.tensors():
            model.all_tied_weights_keys[f"{name}.{PARAMETERS[field]}"] = f"{layer.name}.{PARAMETERS[field]}"


def give_to_head(model: PreTrainedModel) -> None:
    """For a tied head that was loaded with the embedding's tensors. It is then as if the head had been quantized."""
    head: Any = output_head(model)
    ties = model.all_tied_weights_keys
    for key, source in list(ties.items()):
        name, _, parameter = key.rpartition(".")
        if parameter in PARAMETERS.values() and model.get_parameter(source) is head._parameters.get(parameter):
            first = source.rpartition(".")[0]
            ties[f"{name}.weight"] = f"{first}.weight"
            del ties[key]
            for module in map(model.get_submodule, (name, first)):
                vars(module).pop("source", None)


def share_or_untie(model: PreTrainedModel, head: Layer, weight: Tensor) -> None:
    """For a head that has just been packed from `weight`, which an embedding may still hold."""
    tied_weights(model).pop(head.key, None)
    is_tied = any(module._parameters.get("weight") is weight for module in model.modules())
    if is_tied and not share_with_embeddings(model, weight):
        for config in tie_flags(model.config):
            config.tie_word_embeddings = False
