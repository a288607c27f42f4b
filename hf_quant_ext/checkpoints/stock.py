"""What transformers makes of a standard-format checkpoint without our import."""

import copy

import torch
from transformers import PreTrainedModel

from ..model.embeddings import embedding_sources
from ..model.naming import StoredNames, split, used_transforms
from ..model.structure import Layer


def misreads(
    model: PreTrainedModel, layers: list[Layer], tied_to_packed: bool, of_format: str | None, stacked: bool
) -> str | None:
    """Why it would run on wrong weights with no error. Such a checkpoint is marked so that it raises."""
    packed = {layer: layer.slot.holder.scheme for layer in layers if layer.slot.holder}
    transforms = used_transforms(model)
    experts = [layer for layer in layers if layer.is_experts]
    dense, names = [layer for layer in packed if not layer.is_experts], StoredNames(transforms)
    if tied_to_packed:
        return "it cannot tie a packed head to its embedding"
    if "embedding" in embedding_sources(model):
        return "it cannot tie one packed embedding to another"
    if of_format:
        return of_format
    if any(layer.slot.transposed for layer in dense):
        return "it does not unpack Conv1D layers"
    if stacked and all(layer.is_interleaved for layer in packed):
        return None  # it may be gpt-oss's own format
    if not all(names.is_native(layer) for layer in experts if layer in packed):
        return "it does not read this model's experts one by one"
    if len({packed.get(layer) for layer in experts}) > 1:
        return "it needs one scheme for all experts"
    reverses = [converter.reverse_transform() for converter in split(transforms)[1]]
    if any(reverse.rename_source_key(layer.key)[1] for layer in dense for reverse in reverses):
        return "it rearranges this model's weights as it loads them"
    return None


def initializer_reads(model: PreTrainedModel, names: list[str]) -> bool:
    """Whether it fails without the `weight` of these layers."""
    with torch.device("meta"), torch.random.fork_rng([]):
        try:
            empty = type(model)(copy.deepcopy(model.config))
            for name in names:
                del empty.get_submodule(name).weight
        except (TypeError, AttributeError):  # it needs more arguments, or was changed after loading
            return False
        try:
            empty.initialize_weights()
        except AttributeError:
            return True
    return False
