"""Follows torch's operations, and has the assembler write a step for each. Values computed meanwhile mean nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cpu import CpuKernel
from ..dispatch import choose
from ..faults import NotRecordable
from ..graph.decomposing import DecomposingMode
from ..operands import checked_for_c, paired
from ..ops import unflatten
from . import indexing
from .assembler import Assembler

aten = torch.ops.aten

# By name, without the mark of an in-place operation.
_UNARY = {name: name for name in ("rsqrt", "tanh", "erf", "sigmoid", "silu")}
_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_BINARY |= {"clamp_min": "larger", "clamp_max": "smaller"}


class Recorder(DecomposingMode):
    """Raises `NotRecordable` before it runs an operation that C does not have."""

    def __init__(self, inputs: Sequence[Tensor], constants: Iterable[Tensor]) -> None:
        super().__init__()
        self.assembler = Assembler(inputs, constants)

    def record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.hf_quant_kernels.infer.default:
            return self._packed(*args)
        if func is aten.lift_fresh.default:
            return self.assembler.constant(args[0])
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        return self._compute(func, args, kwargs)

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        write, name = self.assembler, func.overloadpacket.__name__
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        plain = "out" not in given and given.get("alpha", 1) == 1 and given.get("rounding_mode") is None
        if plain and (op := (_UNARY | _BINARY).get(name.removesuffix("_"))) is not None:
            if name.endswith("_"):
                write.will_change(args[0])
            out = args[0] if name.endswith("_") else write.new(func(*args, **kwargs))
            write.map(op, out, *args[: 2 if op in _BINARY.values() else 1])
        elif func is aten.copy_.default:
            write.will_change(out := args[0])
            write.map("copy", out, args[1])
        elif func in (aten.clone.default, aten._to_copy.default):
            write.map("copy", out := write.new(func(*args, **kwargs)), args[0])
        elif func is aten.cat.default:
            out, dim = write.new(func(*args, **kwargs)), given.get("dim", 0)
            parts = [part for part in args[0] if part.numel()]
            for place, part in zip(out.split([part.shape[dim] for part in parts], dim), parts, strict=True):
                write.map("copy", place, part)
        elif func in (aten.mean.dim, aten.sum.dim_IntList) and len(given["dim"] or ()) == 1:
            out, dim = write.new(func(*args, **kwargs)), given["dim"][0]
            kept = out if given.get("keepdim") else out.unsqueeze(dim)
            write.along(name, dim, kept, args[0])
        elif func is aten._softmax.default:
            write.along("softmax", args[1], out := write.new(func(*args, **kwargs)), args[0])
        elif func is aten.topk.default and given.get("largest", True):
            out = tuple(map(write.new, func(*args, **kwargs)))
            write.along("top", given.get("dim", -1), out[0], args[0], out[1])
        elif func is aten.mm.default:
            write.dense(out := write.new(args[0].new_zeros(len(args[0]), args[1].shape[1])), args[0], args[1].T)
        elif func in indexing.WRITERS:
            out = indexing.WRITERS[func](write, *args, **kwargs)
        else:
            raise NotRecordable(f"it uses {func}")
        return out

    def _packed(self, x: Tensor, bias: Any, ids: Any, order: Any, tensors: list[Tensor], settings: str) -> Tensor:
        weight, backend = unflatten(tensors, settings)
        if not isinstance(choose(backend, weight.scheme, weight.in_features, x.dtype, x.device).kernel, CpuKernel):
            raise NotRecordable("not all of its layers run on the cpu kernel")
        shape = x.shape[:-1] if ids is None else ids.shape
        with self:
            x, weight, bias, ids = checked_for_c(x, weight, bias, ids)
            x, ids = paired(x, weight, ids)
        out = self.assembler.new(x.new_zeros(*shape, weight.codes.shape[-2]))
        self.assembler.packed(out, x, weight, bias, ids)
        return out
