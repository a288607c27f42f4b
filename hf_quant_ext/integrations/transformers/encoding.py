"""What a save writes. transformers' own hook calls `begin`, so the files are right without our wrapper."""

from torch import Tensor
from transformers import PreTrainedModel

from ...checkpoints import gate
from ...checkpoints.writing import encode, floats
from ...model.embeddings import tie_flags
from ...nn import packed_modules
from ...utils import compat

_CHANGED = "_changed_for_saving"


def check(model: PreTrainedModel) -> None:
    if getattr(model.config, "distributed_config", None) is not None:
        raise ValueError("Each rank holds only a part of this model. Save it from a load without tensor parallelism.")
    if any(name.endswith(".base_layer") for name, _ in model.named_modules()):
        raise ValueError("This model has adapters attached. Save the PeftModel, or merge_and_unload() first.")


def begin(model: PreTrainedModel) -> dict[str, Tensor] | None:
    """Brings the config up to date, and gives the tensors under their stored names. None means the model's own."""
    if getattr(model, compat.HAS_ADAPTER, False):  # only the adapter is saved
        return None
    check(model)
    end(model)
    quantizer = model.hf_quantizer
    gate.check_finite(model, quantizer.carried.tensors.items())
    changes: list[tuple[object, str, object]] = [
        (model, compat.WEIGHT_CONVERSIONS, [])
    ]  # or it would rename them again
    if any(packed_modules(model)):
        layout = quantizer.refresh(model, to_save=True)
        tensors = encode(model, layout.writer)
        changes += [(config, "tie_word_embeddings", False) for config in tie_flags(model.config) if layout.untie]
    else:  # a merge has left no layer quantized
        quantizer.dequantize(model)
        if not quantizer.carried.tensors:
            return None
        tensors = floats(model) | quantizer.carried.floats(model.dtype)
    vars(model)[_CHANGED] = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    for owner, name, value in changes:
        setattr(owner, name, value)
    return tensors


def end(model: PreTrainedModel) -> None:
    """Undoes what `begin` set for transformers to read. Nothing that runs the model reads it, so this can wait."""
    for owner, name, value in vars(model).pop(_CHANGED, ()):
        setattr(owner, name, value)
