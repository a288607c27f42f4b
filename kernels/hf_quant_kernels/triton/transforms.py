"""The kernel that transforms a layer's inputs before its matmul, as `transform_inputs` does."""

import triton
import triton.language as tl

from ..scheme import ROTATIONS
from .siblings import own
from .tiles import load_within

_MOST_PASSES = tl.constexpr(len(ROTATIONS))


@triton.jit
def rotated(values):
    """An orthonormal Hadamard transform along the rows of float32 `values`. Every pass is the same butterfly."""
    ROWS: tl.constexpr = values.shape[0]
    SIZE: tl.constexpr = values.shape[1]
    for done in tl.static_range(_MOST_PASSES):
        if SIZE >> done > 1:
            even, odd = tl.split(tl.reshape(values, (ROWS, SIZE // 2, 2)))
            values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (ROWS, SIZE))
    return values * SIZE**-0.5


@triton.jit(do_not_specialize=["ids"])
def transform_inputs(
    x, out, ids,
    order, column_scales, slots, experts,
    K: tl.constexpr, ROTATION: tl.constexpr, BK: tl.constexpr, SIBLINGS: tl.constexpr,
):  # fmt: skip
    """BK values of one row of `out` [SIBLINGS, rows, K]. With `ids`, each row names its expert."""
    row, layer = tl.program_id(0).to(tl.int64), tl.program_id(2)
    columns = tl.program_id(1) * BK + tl.arange(0, BK)
    at = columns
    if ids is not None:
        at += tl.minimum(tl.maximum(tl.load(ids + row), 0), experts - 1) * K
    x += row // slots * K
    if order is not None:
        named = load_within(own(order, layer, SIBLINGS) + at, columns, K, K % BK == 0)
        values = tl.load(x + tl.minimum(tl.maximum(named, 0), K - 1))  # whatever the tensor holds
    else:
        values = load_within(x + columns, columns, K, K % BK == 0).to(tl.float32)
        if column_scales is not None:
            values *= load_within(own(column_scales, layer, SIBLINGS) + at, columns, K, K % BK == 0).to(tl.float32)
        values = tl.reshape(rotated(tl.reshape(values, (BK // ROTATION, ROTATION))), (BK,))
    tl.store(out + (layer * tl.num_programs(0) + row) * K + columns, values.to(out.dtype.element_ty), mask=columns < K)
