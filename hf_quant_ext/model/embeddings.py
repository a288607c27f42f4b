"""The input embedding, which may be packed by itself, or share the head's packed weight."""

from torch import nn
from transformers import PreTrainedModel

from ..nn import QuantEmbedding, Slot
from .structure import Layer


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


def tied_to(model: PreTrainedModel, layer: Layer) -> dict[str, nn.Module]:
    """The other modules that have its weight, such as the head, or an encoder's and a decoder's embeddings."""
    names = [key.removesuffix(".weight") for key, source in model.all_tied_weights_keys.items() if source == layer.key]
    return {name: model.get_submodule(name) for name in names}


def can_stand_alone(model: PreTrainedModel, layer: Layer) -> bool:
    return all(isinstance(module, nn.Embedding) for module in tied_to(model, layer).values())


def embedding_sources(model: nn.Module) -> set[str]:
    return {module.source for module in model.modules() if isinstance(module, QuantEmbedding)}
