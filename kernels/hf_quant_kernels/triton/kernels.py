"""The matmuls for 16- and 32-bit activations. All accumulate in float32, in a fixed order.

Each takes a line of arguments that change from call to call, then a line of the layer's own, and then constants.
"""

import triton
import triton.language as tl

from .fragments import as_fragments, fragment_columns, load_integer_fragments, restore_rows, waited_for
from .outputs import is_spare, own_rows, own_steps, peek_counter, store_sums
from .siblings import own, own_layer
from .tiles import load_inputs, load_weight, load_within, tile_rows


@triton.jit(do_not_specialize=["ids"])
def gemv(
    x, out, ids,
    bias, codes, scales, zeros, n, scale_rows, slots, experts,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, ZEROS: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    """One input row times BN weight rows, without tensor cores. With `ids`, each output row names its expert."""
    pair = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1).to(tl.int64) * BN
    expert = 0
    if ids is not None:
        named = tl.load(ids + pair)
        expert = tl.minimum(tl.maximum(named, 0), experts - 1)
    sums = tl.zeros((BN, BK), tl.float32)
    for step in range((K + BK - 1) // BK):
        columns = step * BK + tl.arange(0, BK)[None, :]
        inputs = load_within(x + pair // slots * K + columns, columns, K, K % BK == 0).to(tl.float32)
        tile = load_weight(
            codes, scales, zeros, expert, first, step, n, scale_rows, K, BITS, GROUP, SPAN, ZEROS, BN, BK, tl.float32
        )
        sums += tile * inputs
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + tile_rows(first, n, BN)).to(tl.float32)
    if ids is not None:
        total = tl.where(named == expert, total, 0.0)
    wanted = first + tl.arange(0, BN)
    tl.store(out + pair * n + wanted, total.to(out.dtype.element_ty), mask=wanted < n)


@triton.jit(do_not_specialize=["m", "ids"])
def gemm(
    x, out, scratch, ids, order, m,
    bias, codes, scales, zeros, n, scale_rows, slots, experts,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, ZEROS: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, BM: tl.constexpr, SPLIT: tl.constexpr, PAIRS: tl.constexpr, RUN: tl.constexpr,
    WARPS: tl.constexpr, HELD: tl.constexpr, ASSEMBLY: tl.constexpr, CONSTRAINTS: tl.constexpr, WGMMA: tl.constexpr,
    SIBLINGS: tl.constexpr, OWN_INPUTS: tl.constexpr,
):  # fmt: skip
    """BM input rows times BN weight rows, over one of SPLIT parts of K.

    With a RUN, the tile stays in registers (fragments.py), and integers are dequantized by the ASSEMBLY.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    if order is not None:
        if is_spare(order, BM):
            return
    seen = peek_counter(scratch, SPLIT)
    expert, exists, pairs, live = own_rows(ids, order, m, experts, BM)
    layer, before, first = own_layer(n, BN, SIBLINGS)
    first = first.to(tl.int64)
    if SIBLINGS > 1:
        out += m.to(tl.int64) * before
        if OWN_INPUTS:
            x += m.to(tl.int64) * layer * K
        codes, scales, n = own(codes, layer, SIBLINGS), own(scales, layer, SIBLINGS), own(n, layer, SIBLINGS)
        scale_rows = n
        if zeros is not None:
            zeros = own(zeros, layer, SIBLINGS)
        if bias is not None:
            bias = own(bias, layer, SIBLINGS)
    starts = x + pairs // slots * K
    if RUN > 0:
        columns = fragment_columns(BK, HELD, RUN)
    else:
        columns = tl.arange(0, BK)
    sums = tl.zeros((BN, BM), tl.float32)
    begin, end = own_steps(K, BK, SPLIT)
    for step in range(begin, end):
        if ASSEMBLY is not None:
            tile = load_integer_fragments(
                codes, scales, zeros, expert, first, step, n,
                K, BITS, GROUP, ZEROS, BN, BK, DTYPE, HELD, RUN, WARPS, ASSEMBLY, CONSTRAINTS,
            )  # fmt: skip
        else:
            tile = load_weight(
                codes, scales, zeros, expert, first, step, n, scale_rows,
                K, BITS, GROUP, SPAN, ZEROS, BN, BK, DTYPE, PAIRS, RUN > 0,
            )  # fmt: skip
            if RUN > 0:
                tile = as_fragments(tile, HELD, RUN, WARPS)
        # The weight goes on the left, the one operand that Hopper's tensor cores take from registers.
        sums = tl.dot(tile, load_inputs(starts, columns, step, K, BK), sums, input_precision="ieee")
        if WGMMA and RUN > 0:
            sums = waited_for(sums)
    if RUN > 0 and ASSEMBLY is None:
        sums = restore_rows(sums, WARPS)
    store_sums(sums, bias, out, scratch, seen, exists, pairs, live, first, n, SPLIT)


@triton.jit(do_not_specialize=["start", "end"])
def expand(
    out, start, end,
    codes, scales, zeros, n, scale_rows,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, ZEROS: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Dequantizes rows [start, end) into `out`."""
    first = start + tl.program_id(0).to(tl.int64) * BN
    step = tl.program_id(1)
    DTYPE: tl.constexpr = out.dtype.element_ty
    tile = load_weight(
        codes, scales, zeros, 0, first, step, n, scale_rows, K, BITS, GROUP, SPAN, ZEROS, BN, BK, DTYPE, PAIRS
    )
    wanted = first + tl.arange(0, BN)[:, None]
    columns = step * BK + tl.arange(0, BK)[None, :]
    tl.store(out + (wanted - start) * K + columns, tile, mask=(wanted < end) & (columns < K))
