"""Counts a packed weight as the parameters that it stands for. transformers has no hook for that."""

import functools

from torch import nn
from transformers import PreTrainedModel

from ...model.structure import CACHE_SCALES, cache_scale_owners
from ...nn import packed_modules


def uncounted(model: PreTrainedModel, exclude_embeddings: bool = False) -> int:
    """What to add to the sum of the stored tensors' sizes."""
    if not (modules := [module for _, module in packed_modules(model)]):
        return 0
    # By their codes, since a head may share an embedding's.
    distinct = {id(module.packed.codes): module for module in modules}
    embeddings = {id(module.packed.codes) for module in modules if isinstance(module, nn.Embedding)}
    counted = distinct.keys() - embeddings if exclude_embeddings else distinct.keys()
    floats = sum(distinct[key].float_shape.numel() for key in counted)
    stored = sum(tensor.numel() for module in distinct.values() for tensor in module.packed.tensors().values())
    return floats - stored - len(CACHE_SCALES) * len(cache_scale_owners(model))


def install() -> None:
    stock = PreTrainedModel.num_parameters

    @functools.wraps(stock)
    def num_parameters(self: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        counted = stock(self, only_trainable, exclude_embeddings)
        return counted if only_trainable else counted + uncounted(self, exclude_embeddings)

    PreTrainedModel.num_parameters = num_parameters
