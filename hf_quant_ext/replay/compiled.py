"""Under `torch.compile` with a static cache, a block that can be replayed is one operation of the graph."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from transformers.cache_utils import StaticLayer

from hf_quant_kernels.cpu.program import Slots

from .calls import UNREAD, Call, Signature, put_together
from .recording import as_result
from .replayer import BLOCKS, is_collecting

_SIGNATURES: dict[str, Signature] = {}


@torch.compiler.assume_constant_result
def _prepare(key: Tensor, signature: Signature, layer: int) -> tuple[str, Any] | None:
    """While the graph is built: the signature's name and the shape of the result, if the block can be replayed."""
    block = BLOCKS[int(key)]
    found = block._replayer.find(block, signature)
    if (
        found is None
        or found.layer != layer
        or [out.dtype for out in found.program.outputs] != [found.program.heads.dtype]
    ):
        return None
    _SIGNATURES[repr(signature)] = signature
    return repr(signature), found.places


def trace_step(block: Any, call: Call | str) -> Any:
    """The block's result, or None if the graph must hold the block's own operations."""
    owner = block._modules.get(block._replayer.cache_owner)
    if isinstance(call, str) or owner is None or is_collecting():
        return None
    index, layers = getattr(owner, "layer_idx", None), call.cache.layers
    layer: Any = layers[index] if isinstance(index, int) and index < len(layers) else None
    if type(layer) is not StaticLayer or not layer.is_initialized or layer.keys.dtype != call.inputs[0].dtype:
        return None
    if not all(has_static_value(size) for tensor in call.inputs for size in tensor.shape):
        return None
    if (prepared := _prepare(block._replayer.key, call.signature, index)) is None:
        return None
    name, places = prepared
    out = torch.ops.hf_quant_ext.replay.default(
        block._replayer.key,
        name,
        call.inputs + call.unread,
        call.mask,
        layer.keys,
        layer.values,
        layer.cumulative_length,
    )
    layer.cumulative_length.add_(1)
    return as_result(places, [out])


class _OneLayer:
    """The cache of a block that has changed since its graph was built, and runs as written."""

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        self._held, self._position = (keys, values), position.view(1)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return tuple(
            old.index_copy_(2, self._position, new) for old, new in zip(self._held, (keys, values), strict=True)
        )


def _replay(
    key: Tensor, name: str, tensors: list[Tensor], mask: Tensor | None, keys: Tensor, values: Tensor, position: Tensor
) -> Tensor:
    block, signature = BLOCKS[key.item()], _SIGNATURES[name]  # type: ignore[index]
    count = len(tensors) - sum([kind == UNREAD for _, kind, _ in signature[1]])
    inputs = [tensor.contiguous() for tensor in tensors[:count]]
    if (found := block._replayer.find(block, signature, mask)) is not None:
        return found.program.run(inputs, mask, Slots(keys, values, position.item()))[0]  # type: ignore[arg-type]
    args, kwargs = put_together(Call(signature, inputs, tensors[count:], mask, _OneLayer(keys, values, position)))
    result = block.plain_class.forward(block, *args, **kwargs)
    return (result[0] if isinstance(result, tuple) else result).to(
        inputs[0].dtype, memory_format=torch.contiguous_format, copy=True
    )


_library = torch.library.Library("hf_quant_ext", "FRAGMENT")
_library.define(f"replay{torch.library.infer_schema(_replay, mutates_args=('keys', 'values'))}")
_library.impl("replay", _replay, "CPU")
torch.library.register_fake(
    "hf_quant_ext::replay", lambda key, name, tensors, *_: tensors[0].new_empty(tensors[0].shape), lib=_library
)
