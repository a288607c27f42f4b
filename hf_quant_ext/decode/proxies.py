"""What a model is given while it is recorded, in place of all whose shape changes with the length of the text."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import AttentionMaskInterface, causal_mask_function, sliding_window_causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_kernels.faults import NotRecordable

from .arguments import CACHE_NAMES

# The attention implementation of a replica that is being recorded.
RECORDING = "hf_quant_ext_recording"
# Where a paged cache keeps each sequence. Its `update` reads them.
PAGING_NAMES = frozenset(("read_index", "write_index", "cu_seq_lens_k", "max_length_k"))
# Options that neither torch's attention nor a plain eager one has a use for: the cache and the mask have seen to them.
_IDLE_OPTIONS = {
    *("is_causal", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
    *("output_hidden_states", "output_router_logits", "num_items_in_batch", "token_type_ids", "mm_token_type_ids"),
    *("tokenizer", "cu_seq_lens_q", "max_length_q", "logits_indices", "logits_processor_args", *PAGING_NAMES),
    *("image_grid_thw", "video_grid_thw", "second_per_grid_ts", *CACHE_NAMES),
}
# All that a model's own eager attention may name. Anything else could depend on the length, which no check would show.
_PLAIN_EAGER = {
    *("module", "query", "key", "value", "attention_mask", "scaling", "dropout", "position_bias", "softcap", "sinks"),
    *("torch", "nn", "functional", "F", "matmul", "softmax", "tanh", "cat", "max", "values", "repeat_kv", "training"),
    *("transpose", "contiguous", "reshape", "expand", "to", "type", "dtype", "float32", "size", "shape", "head_dim"),
    "num_key_value_groups",
}


def _refuse(*_: Any) -> NoReturn:
    raise NotRecordable("it computes on positions, the mask or the cache")


class TensorProxy(Tensor):
    """Stands for a tensor whose shape or values change between steps. It can only be passed on."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse()

    @classmethod
    def make(cls) -> Any:
        return torch.empty(0, device="cpu").as_subclass(cls)


class LengthProxy:
    __eq__ = __ne__ = __bool__ = __hash__ = _refuse  # all else fails by itself


class Padding(TensorProxy):
    """The caller's mask, [batch, length]. It allows what transformers does on the way to the mask function."""

    ndim, shape = 2, (LengthProxy(), LengthProxy())  # type: ignore[assignment]

    def to(self, *args: Any, **kwargs: Any) -> "Padding":
        return self

    def view(self, *shape: Any) -> "Padding":
        return self if shape[1:] == (-1,) else _refuse()


class CausalMask(TensorProxy):
    """What the mask function gives."""

    window: int | None
    is_padded: bool


def _window_of(function: Any) -> int | None:
    """Only transformers' own causal and sliding functions are known. No probe could rule out all others."""
    if function is causal_mask_function:
        return None
    sliding = sliding_window_causal_mask_function(1)
    overlay, _ = _captured(sliding)
    parts: Any = _captured(function) if function.__code__ is sliding.__code__ else ()
    if len(parts) != 2 or parts[0].__code__ is not overlay.__code__ or parts[1] is not causal_mask_function:
        raise NotRecordable("its mask is neither causal nor a sliding window")
    return _captured(parts[0])


def _captured(function: Any) -> Any:
    (cell,) = function.__closure__
    return cell.cell_contents


def _make_mask(mask_function: Any, attention_mask: Any = None, **_: Any) -> CausalMask:
    if attention_mask is not None and type(attention_mask) is not Padding:
        raise NotRecordable("it makes a mask of its own")
    mask = CausalMask.make()
    mask.window, mask.is_padded = _window_of(mask_function), attention_mask is not None
    return mask


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    if module._proxy.is_eager:
        code = inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"].__code__
        if other := {*code.co_names, *code.co_varnames[: code.co_argcount]} - _PLAIN_EAGER:
            raise NotRecordable(f"its eager attention uses {min(other)}")
    return module._proxy.attend(*args, **kwargs)


def check_idle(options: dict[str, Any]) -> None:
    """For the options of an attention function that are left over."""
    for name, option in options.items():
        is_off = option is None or (type(option) in (bool, int, float) and not option)
        if not is_off and name not in _IDLE_OPTIONS:
            raise NotRecordable(f"its attention takes {name}")


ALL_ATTENTION_FUNCTIONS.register(RECORDING, _attend)
AttentionMaskInterface.register(RECORDING, _make_mask)
