"""Turns a quantized model back into a float one."""

import itertools

import torch
from torch import nn
from transformers import PreTrainedModel

from .. import decode
from ..formats.section import DEQUANTIZED
from ..model.selection import Selection
from ..model.structure import CACHE_SCALES, cache_scale_owners
from ..nn import ExpandingWeight, Packed, Slot, make_dense, packed_modules
from ..nn.linear import CHANGED_FROM
from ..utils import compat, workspace


def dequantize(model: PreTrainedModel, dtype: torch.dtype | None, lazily: bool = False) -> None:
    """`lazily` makes no float copy, and is for a model that is about to be quantized again."""
    modules = dict(packed_modules(model))
    if any(module.packed.codes.is_meta for module in modules.values()):
        raise ValueError("A model with offloaded layers cannot be dequantized in place. Load it without offloading.")
    # transformers passes `config.dtype` by default, and that does not follow `model.to()`.
    dtype = None if dtype in (model.dtype, model.config.dtype) else dtype
    # The list also keeps the codes alive, so that their ids stay distinct below.
    earlier = [module.packed for module in modules.values()]
    earlier += [vars(module).pop(CHANGED_FROM) for module in model.modules() if CHANGED_FROM in vars(module)]
    setattr(model.config, DEQUANTIZED, min((weight.scheme.bits for weight in earlier), default=None))
    decode.remove(model)
    made = {}  # a head and an embedding go on sharing one weight
    for name, module in modules.items():
        shared = id(module.packed.codes), module.transposed
        if shared not in made:
            made[shared] = nn.Parameter(_expanding(module) if lazily else _dense(name, module, dtype))
        parent, _, attribute = name.rpartition(".")
        slot = Slot(module) if hasattr(module, "float_class") else Slot(model.get_submodule(parent), attribute)
        make_dense(slot, made[shared])
    for owner, name in itertools.product(cache_scale_owners(model), CACHE_SCALES):
        del owner._parameters[name]
    for part in model.modules():
        if hasattr(getattr(part, "config", None), "to_dict"):
            vars(part.config).pop(compat.IS_QUANTIZED, None)
    if dtype is not None:
        model.to(dtype)


def _dense(name: str, module: Packed, dtype: torch.dtype | None) -> torch.Tensor:
    return workspace.current().spill(f"float.{name}", {"weight": module.dense(dtype)})["weight"]


def _expanding(module: Packed) -> ExpandingWeight:
    packed = module.packed.map(torch.Tensor.detach)
    like = torch.empty(module.float_shape, dtype=module.dtype, device="meta")
    return ExpandingWeight(lambda: packed, packed.scheme, like, packed.codes.device, module.transposed)


def check_not_on_a_grid(model: nn.Module, selection: Selection) -> None:
    """Rounding to the grid that weights lie on, or to a finer one, would silently undo a gentle fine-tune."""
    # Older checkpoints say `true`, which counts as 1 bit.
    bits = vars(model.config).pop(DEQUANTIZED, None) if isinstance(model, PreTrainedModel) else None
    if bits and any(scheme.bits >= bits for scheme in selection.schemes.values()):
        raise ValueError(
            "These weights came from dequantize(), so a small change to them, such as a merged LoRA, would round away. "
            "Give the PEFT model to hf_quant_ext.quantize, or its adapter folder to the quantize command. If there is "
            f"no such change, or every weight was trained, remove {DEQUANTIZED} from the model's config."
        )
