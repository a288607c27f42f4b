"""Counts a packed weight as the parameters that it stands for. Neither transformers nor PEFT has a hook for that."""

import functools
from typing import Any

from torch import nn

from ..nn import packed_modules


def _uncounted(model: Any, exclude_embeddings: bool = False) -> int:
    """What to add to the sum of the stored tensors' sizes."""
    if not (modules := [module for _, module in packed_modules(model)]):
        return 0
    # By their codes, since a head may share an embedding's.
    distinct = {id(module.packed.codes): module for module in modules}
    embeddings = {id(module.packed.codes) for module in modules if isinstance(module, nn.Embedding)}
    counted = distinct.keys() - embeddings if exclude_embeddings else distinct.keys()
    floats = sum(distinct[key].float_shape.numel() for key in counted)
    stored = sum(tensor.numel() for module in distinct.values() for tensor in module.packed.tensors().values())
    cache_scales = sum(key.endswith((".k_scale", ".v_scale")) for key, _ in model.named_parameters())
    return floats - stored - cache_scales


def teach_transformers(model_class: Any) -> None:
    stock = model_class.num_parameters

    @functools.wraps(stock)
    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        counted = stock(self, only_trainable, exclude_embeddings)
        return counted if only_trainable else counted + _uncounted(self, exclude_embeddings)

    model_class.num_parameters = num_parameters


def teach_peft(model_class: Any) -> None:
    stock = model_class.get_nb_trainable_parameters

    @functools.wraps(stock)
    def get_nb_trainable_parameters(self: Any) -> tuple[int, int]:
        trainable, everything = stock(self)
        return trainable, everything + _uncounted(self)

    model_class.get_nb_trainable_parameters = get_nb_trainable_parameters
