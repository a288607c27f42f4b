"""Turns a quantized model that has been fine-tuned into a float one, in which the change will survive rounding."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize

from ..algorithms.dither import cast_at_random, in_whole_steps
from ..algorithms.solve import round_to_nearest
from ..checkpoints.card.origin import origin_in_memory
from ..config import ExtConfig
from ..formats.section import DEQUANTIZED
from ..model.naming import StoredNames, used_transforms
from ..model.structure import find_layers, wanted_dtypes
from ..nn import packed_modules
from ..nn.linear import CHANGED_FROM
from ..quantization.selection import select
from ..utils.messages import cause, warn
from . import history

# How far a quantized weight may lie from its original: this many times plain rounding's error, plus a share of itself.
# GPTQ moves weights further than rounding does, and further again to make up for earlier layers.
_ROUNDING_ERRORS, _DRIFT = 2.0, 0.1


class _NoOriginals(Exception):
    """Says why, as the end of a sentence."""


def as_float(model: PreTrainedModel, config: ExtConfig) -> dict[str, Any]:
    """Makes a fine-tuned model ready for `config`. Returns what its card should say of where it came from."""
    before = getattr(model, "hf_quantizer", None)
    if before is None:
        return origin_in_memory(model.config).saved()
    if not history.our_quantizer(model):
        raise ValueError(
            "This model was quantized by another library. Load its float base, or call enable() before loading it."
        )
    is_folded = history.has_folded_scales(model)
    _restore(model, config)
    return before.origin.saved() | ({"folded_before": True} if is_folded else {})


def is_changed(model: PreTrainedModel) -> bool:
    """Whether a quantized layer has been written to."""
    return any(CHANGED_FROM in vars(module) for module in model.modules())


def _originals(model: PreTrainedModel) -> dict[str, Tensor]:
    """The float weights that the model was quantized from, mapped from their files."""
    if history.has_folded_scales(model):
        raise _NoOriginals("scales were folded into it")
    if (source := history.float_source(model)) is None:
        raise _NoOriginals("no checkpoint is known to hold them")
    try:
        found = type(model).from_pretrained(**source).state_dict()
    except (OSError, ValueError) as error:
        raise _NoOriginals(f"they did not load ({cause(error)})") from None
    # Norms are neither quantized nor adapted, and no two trained models share them.
    vectors = {key: t for key, t in model.state_dict().items() if t.dim() == 1 and key in found}
    same = sum(t.shape == found[key].shape and _is_close(t, found[key]) for key, t in vectors.items())
    if same < len(vectors) / 2 or any(key.endswith(("weight_packed", "qweight")) for key in found):
        raise _NoOriginals("the checkpoint that held them now has other weights")
    transposed = {layer.key for layer in find_layers(model) if layer.slot.transposed}
    for key, packed in _packed_weights(model).items():
        if key in found and not _was_rounded_from(packed, found[key].mT if key in transposed else found[key]):
            raise _NoOriginals(f"the checkpoint that held them now has other weights, such as {key}")
    return found


def _packed_weights(model: PreTrainedModel) -> dict[str, QuantizedWeight]:
    """By the float weight's key. A layer that a merge has turned to floating point gives what it held before."""
    weights = {}
    for layer in find_layers(model):
        holder = layer.slot.holder
        if (packed := vars(layer.slot.module).get(CHANGED_FROM) if holder is None else holder.packed) is not None:
            weights[layer.key] = packed
    return weights


def _was_rounded_from(packed: QuantizedWeight, original: Tensor) -> bool:
    if tuple(packed.shape) != tuple(original.shape):  # replaced, as when the vocabulary grows
        return True
    scheme, original = packed.scheme, original.float()
    if scheme.axis == 0 or scheme.reordered or packed.in_features % (scheme.group_size or 1):
        scheme = scheme._replace(group_size=None)  # a coarser grid, so the bound only grows
    allowed = _ROUNDING_ERRORS * (round_to_nearest(original, scheme) - original).norm() + _DRIFT * original.norm()
    error = (dequantize(packed, torch.float32).cpu() - original).norm()
    return bool(error <= min(allowed, original.norm()))  # unrelated weights are 1.4 norms apart


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    return torch.equal(ours.cpu().bfloat16(), theirs.to(ours.dtype).bfloat16())


@torch.no_grad()
def _restore(model: PreTrainedModel, config: ExtConfig) -> None:
    """Each weight becomes the original one plus its change. Failing that, the change is rounded to whole steps."""
    try:
        originals = _originals(model)
    except _NoOriginals as reason:
        originals = {}
        warn(
            f"The fine-tune cannot be merged into this model's original float weights, because {reason}. "
            "It is merged into the quantized ones, and rounded so that it survives. That loses more."
        )
    changed = {name: vars(m)[CHANGED_FROM] for name, m in model.named_modules() if CHANGED_FROM in vars(m)}
    unchanged = [name for name, _ in packed_modules(model)]
    # prepare_model_for_kbit_training has cast the model to float32, and it should not ship so.
    dtype = model.config.dtype
    model.dequantize()
    delattr(model.config, DEQUANTIZED)  # it is for weights that stay on their grid
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in unchanged:
        key = name if name in parameters else f"{name}.weight"
        if key in originals and originals[key].shape == parameters[key].shape:
            parameters[key].data = originals[key].to(parameters[key].device)
    transposed = {layer.name for layer in find_layers(model) if layer.slot.transposed}
    generator, schemes = torch.Generator().manual_seed(config.seed), _schemes_to_come(model, config)
    for name, old in changed.items():
        weight, original = parameters[f"{name}.weight"], originals.get(f"{name}.weight")
        turn: Any = Tensor.t if name in transposed else Tensor.detach
        # A budget has yet to choose. The old steps are then right on average for any finer grid.
        scheme = old.scheme if config.recipe().target_bits or config.max_size else schemes.get(name)
        found = _restored(turn(weight.data), old, None if original is None else turn(original), scheme, generator)
        weight.data = turn(cast_at_random(found.float(), dtype, generator)).contiguous()
    for key, wanted in wanted_dtypes(model, dtype).items():
        parameters[key].data = parameters[key].data.to(wanted)


def _schemes_to_come(model: PreTrainedModel, config: ExtConfig) -> dict[str, Scheme]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come again when the model is quantized
        return select(model, copy.deepcopy(config), StoredNames(used_transforms(model))).schemes


def _restored(
    weight: Tensor, old: QuantizedWeight, original: Tensor | None, scheme: Scheme | None, generator: torch.Generator
) -> Tensor:
    if tuple(weight.shape) != tuple(old.shape):  # replaced, as when the vocabulary grows
        return weight
    rounded = dequantize(old, weight.dtype).to(weight.device, torch.float32)
    change = weight.float() - rounded
    if original is not None and original.shape == weight.shape:
        return original.to(weight.device, torch.float32) + change
    return weight if scheme is None else rounded + in_whole_steps(change, old, scheme, generator)
