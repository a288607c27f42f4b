"""What `.weight` gives on a quantized layer: shape, dtype and device for free, and values when they are used."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..utils import compat
from .packed import Packed

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class LazyWeight(Tensor):
    """Writing to one, as a LoRA merge does, turns its layer back to floating point so that the change is kept."""

    layer: Any
    views: tuple[Any, ...]  # the view operations between the layer's weight and this tensor
    _is_param = True  # passes for a Parameter

    @staticmethod
    def __new__(cls, layer: Packed, like: Tensor | None = None, views: tuple[Any, ...] = ()) -> "LazyWeight":
        shape, device = layer.float_shape if like is None else like.shape, layer.packed.codes.device
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.dtype, device=device)
        weight.layer, weight.views = layer, views
        setattr(weight, compat.IS_INITIALIZED, True)
        return weight

    def values(self, writing: bool = False) -> Tensor:
        if writing and isinstance(self.layer, Packed):
            self.layer.weight = self.layer.dense()
        return self._viewed(self.layer.dense() if isinstance(self.layer, Packed) else self.layer.weight.data)

    def _viewed(self, tensor: Tensor) -> Tensor:
        for operation, arguments, options in self.views:
            tensor = operation(tensor, *arguments, **options)
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if isinstance(first, cls):
            if name == "__set__" and func.__self__.__name__ == "data":
                if not (isinstance(args[1], cls) and args[1].layer is first.layer):
                    first.values(writing=True)
                    first.layer.weight.data = args[1]
                elif not isinstance(first.layer, Packed):
                    # After `weight.data -= x`. OLoRA then makes this a real parameter's data, so it needs the memory.
                    with torch._C.DisableTorchFunctionSubclass():
                        func(first, first.values())
                return None
            if name in ("numpy", "tolist", "__array__", "__repr__", "__deepcopy__", "__reduce_ex__"):
                return func(first.values(), *args[1:], **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and func.is_view and hasattr(first.layer, "packed"):
            views = first.views if func in _ALIASES else (*first.views, (func, args[1:], kwargs))
            like = func(torch.empty(first.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs)
            if isinstance(like, Tensor) and like.dtype == first.dtype:
                return cls(first.layer, like, views)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                for target in tree_leaves(given.get(argument.name)):
                    if isinstance(target, cls):
                        target.values(writing=True)
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs))
        return func(*args, **kwargs)
