"""Which nodes a generated kernel can compute, and how. It sees each result as rows along its last dimension."""

import math
from typing import Any, Literal, NamedTuple

from ..weight import FLOATS
from .decomposing import aten
from .nodes import Node, Ref

# Triton's expressions, on float32 values.
_POINTWISE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "clamp_min": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "clamp_max": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "rsqrt": "tl.rsqrt({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "erf": "tl.erf({0})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "silu": "{0} / (1.0 + tl.exp(-{0}))",
    "tanh": "1.0 - 2.0 / (1.0 + tl.exp(2.0 * {0}))",
    "clone": "{0}",
    "_to_copy": "{0}",
}
# A row that is summed must fit one program's registers.
WIDEST_ROW = 16384
# A sum over another dimension is written out, as over a token's experts.
_MOST_TERMS = 16


class Formula(NamedTuple):
    """Each read has the result's dimensions. Only for "pointwise" is its last one as long as the result's."""

    node: Node
    kind: Literal["pointwise", "row_sum", "concatenation"]
    reads: list[Ref]
    expression: str = ""  # of the reads, or of the sum

    @property
    def out(self) -> Ref:
        return self.node.outputs[0]


def _is_rows(ref: Ref) -> bool:
    """Whether it fills its buffer, with neighbours along the last dimension."""
    if not ref.shape or not ref.numel or ref.offset or (ref.shape[-1] > 1 and ref.strides[-1] != 1):
        return False
    filled = 1
    for stride, size in sorted(zip(ref.strides, ref.shape, strict=True)):
        if size > 1 and stride != filled:
            return False
        filled *= size
    return True


def _broadcast(ref: Ref, shape: tuple[int, ...]) -> Ref:
    strides = [stride if size > 1 else 0 for size, stride in zip(ref.shape, ref.strides, strict=True)]
    return ref._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + tuple(strides))


def _pointwise(node: Node, expression: str) -> Formula | None:
    operands: list[str] = []
    reads: list[Ref] = []
    for value in node.args:
        if isinstance(value, Ref):
            operands.append(f"{{{len(reads)}}}")
            reads.append(_broadcast(value, node.outputs[0].shape))
        elif type(value) in (int, float) and math.isfinite(value):
            operands.append(f"({float(value)!r})")
        else:
            return None
    is_plain = len(operands) == (2 if "{1}" in expression else 1) and not {"alpha", "rounding_mode"} & {*node.kwargs}
    return Formula(node, "pointwise", reads, expression.format(*operands)) if is_plain else None


def _sum(node: Node, x: Ref, dims: Any, keepdim: bool = False) -> Formula | None:
    if len(dims or ()) != 1 or not x.shape:
        return None
    dim = dims[0] % len(x.shape)
    count = x.shape[dim]
    divided = f" / {count}.0" if node.op is aten.mean.dim else ""
    if keepdim and dim == len(x.shape) - 1:
        return Formula(node, "row_sum", [x], "{0}" + divided) if count <= WIDEST_ROW else None
    if count > _MOST_TERMS:
        return None
    strides = (*x.strides[:dim], *[0] * keepdim, *x.strides[dim + 1 :])
    term = _broadcast(x._replace(shape=node.outputs[0].shape, strides=strides), node.outputs[0].shape)
    terms = [term._replace(offset=x.offset + at * x.strides[dim]) for at in range(count)]
    return Formula(node, "pointwise", terms, "(" + " + ".join(f"{{{at}}}" for at in range(count)) + ")" + divided)


def _concatenation(node: Node, parts: list[Ref], dim: int = 0) -> Formula | None:
    rank = len(node.outputs[0].shape)
    return Formula(node, "concatenation", parts) if dim % rank == rank - 1 else None


def lower(node: Node) -> Formula | None:
    if len(node.outputs) != 1 or not hasattr(node.op, "overloadpacket") or not _is_rows(out := node.outputs[0]):
        return None
    if not all(ref.dtype in FLOATS and ref.numel for ref in (out, *node.reads)):
        return None
    name = node.op.overloadpacket.__name__
    if node.overwrites is not None:
        name = name.removesuffix("_") if node.overwrites.numel == out.numel else ""
    if name in _POINTWISE:
        return _pointwise(node, _POINTWISE[name])
    if node.op in (aten.mean.dim, aten.sum.dim_IntList):
        return _sum(node, *node.args)
    return _concatenation(node, *node.args) if node.op is aten.cat.default else None
