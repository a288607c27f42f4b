"""Takes a model's arguments apart: the tensors that a recording reads, and the rest, which must match it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as module_hooks
from transformers.utils import output_capturing

from ..utils import compat
from .fp8_cache import Fp8Cache

PLAIN_TYPES = frozenset((type(None), bool, int, float, str))
CACHE_NAMES = ("cache", "past_key_values", "layer_past", "cache_params")
MASK_NAME = "attention_mask"
_TOKEN_NAMES = ("decoder_input_ids", "input_ids", "inputs_embeds")
# With more sequences, the matmuls take nearly all the time.
_MOST_ROWS = {"cpu": 32, "cuda": 256}
_collector = getattr(output_capturing, compat.OUTPUT_COLLECTOR)


class ModelCall(NamedTuple):
    """One new token for each sequence."""

    signature: tuple[Any, ...]  # calls with the same one can share a recording
    settings: dict[str, Any]
    inputs: dict[str, Tensor]
    growing: dict[str, Tensor]  # as long as the text, so a recording may only hand them on
    cache_name: str
    cache: Any
    mask: Tensor | None  # of padding
    rows: int
    device: torch.device


class Unfit(NamedTuple):
    """A step of decoding that no recording can take."""

    device: torch.device
    reason: str


def is_collecting() -> bool:
    """Whether transformers' hooks are gathering outputs, as for `output_router_logits`."""
    return bool(_collector.get())


def global_unsupported_reason(device_type: str) -> str | None:
    """What in torch's own state rules out any replay."""
    if torch.is_grad_enabled():
        return "gradients are on"
    if torch.is_autocast_enabled(device_type):
        return "autocast is on"
    if module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks:
        return "there is a hook on all modules"
    return None


def take_apart(names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall | Unfit | None:
    """`names` are those of the positional arguments. None means that this is no step of decoding."""
    given = dict(zip(names, args, strict=False), **kwargs)
    cache_name = next((name for name in CACHE_NAMES if given.get(name) is not None), None)
    tokens = next((given[name] for name in _TOKEN_NAMES if given.get(name) is not None), None)
    if cache_name is None or len(given) != len(args) + len(kwargs) or type(tokens) is not Tensor:
        return None
    if tokens.dim() < 2 or tokens.shape[1] != 1 or (device := tokens.device).type not in _MOST_ROWS:
        return None
    if not 0 < (rows := len(tokens)) <= _MOST_ROWS[device.type]:
        return Unfit(device, f"it has over {_MOST_ROWS[device.type]} sequences")
    if "encoder_outputs" in given:
        return Unfit(device, "it is an encoder-decoder")
    if reason := global_unsupported_reason(device.type):
        return Unfit(device, reason)
    cache, mask = given.pop(cache_name), given.pop(MASK_NAME, None)
    if mask is not None and not (type(mask) is Tensor and mask.dim() == 2 and mask.device == device):
        return Unfit(device, "its mask is of another kind")
    given.pop("tokenizer", None)  # `generate` hands it on, and no model reads it
    settings, inputs, growing = {}, {}, {}
    for name, value in given.items():
        if type(value) in PLAIN_TYPES:
            settings[name] = value
        elif type(value) is Tensor and name.endswith("token_type_ids") and value.shape[-1] > 1:
            growing[name] = value
        elif type(value) is Tensor and value.device == device:
            inputs[name] = value
        else:
            return Unfit(device, f"it is given a {type(value).__name__} as {name}")
    layouts = [(name, tensor.shape, tensor.dtype) for name, tensor in inputs.items()]
    signature = (device, cache_name, type(cache) is Fp8Cache, *settings.items(), *layouts, *growing)
    return ModelCall(signature, settings, inputs, growing, cache_name, cache, mask, rows, device)
