"""The matmuls for 16- and 32-bit activations. All accumulate in float32, and none uses atomics."""

import triton
import triton.language as tl

from .tiles import is_spare, load_weight, load_within, tile_inputs


@triton.jit
def gemv(
    x,
    bias,
    ids,
    out,
    slots,
    experts,
    codes,
    scales,
    zeros,
    n,
    scale_rows,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ZEROS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """One input row times BN weight rows, without tensor cores. With `ids`, each output row names its expert."""
    pair = tl.program_id(1).to(tl.int64)
    wanted = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    rows = tl.minimum(wanted, n - 1)
    expert = 0
    if ids is not None:
        named = tl.load(ids + pair)
        expert = tl.minimum(tl.maximum(named, 0), experts - 1)
    sums = tl.zeros((BN, BK), tl.float32)
    for step in range((K + BK - 1) // BK):
        columns = step * BK + tl.arange(0, BK)[None, :]
        inputs = load_within(x + pair // slots * K + columns, columns, K, K % BK == 0).to(tl.float32)
        tile = load_weight(
            codes, scales, zeros, expert, rows, step, n, scale_rows, K, BITS, GROUP, SPAN, ZEROS, BN, BK, tl.float32
        )
        sums += tile * inputs
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    if ids is not None:
        total = tl.where(named == expert, total, 0.0)
    tl.store(out + pair * n + wanted, total.to(out.dtype.element_ty), mask=wanted < n)


@triton.jit(do_not_specialize=["m"])
def gemm(
    x,
    bias,
    order,
    routes,
    out,
    m,
    slots,
    codes,
    scales,
    zeros,
    n,
    scale_rows,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ZEROS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BM: tl.constexpr,
    SPLIT: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """BM input rows times BN weight rows over one of SPLIT parts of K, into out [SPLIT, m, n].

    A turn takes UNROLL tiles, so that a tile can be as narrow as a group and loads are still long.
    """
    if routes is not None:
        if is_spare(routes):
            return
    expert, pairs, live = tile_inputs(order, routes, m, BM)
    wanted = tl.program_id(1).to(tl.int64) * BN + tl.arange(0, BN)
    rows = tl.minimum(wanted, n - 1)
    starts = x + (pairs // slots * K)[None, :]
    sums = tl.zeros((BN, BM), tl.float32)
    STEPS: tl.constexpr = (K + BK - 1) // BK // SPLIT
    for turn in range(STEPS // UNROLL):
        for part in tl.static_range(UNROLL):
            step = tl.program_id(2) * STEPS + turn * UNROLL + part
            columns = step * BK + tl.arange(0, BK)[:, None]
            inputs = load_within(starts + columns, columns, K, K % BK == 0)
            tile = load_weight(
                codes,
                scales,
                zeros,
                expert,
                rows,
                step,
                n,
                scale_rows,
                K,
                BITS,
                GROUP,
                SPAN,
                ZEROS,
                BN,
                BK,
                inputs.dtype,
            )
            # The weight goes on the left, the one operand that Hopper's tensor cores take from registers.
            sums = tl.dot(tile, inputs, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[:, None]
    at = (tl.program_id(2) * m.to(tl.int64) + pairs[None, :]) * n + wanted[:, None]
    tl.store(out + at, sums.to(out.dtype.element_ty), mask=live[None, :] & (wanted < n)[:, None])


@triton.jit(do_not_specialize=["m"])
def add_parts(parts, bias, out, m, n, SPLIT: tl.constexpr, BN: tl.constexpr):
    """Sums a split GEMM's parts in a fixed order, so that results repeat exactly."""
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * BN + tl.arange(0, BN)
    total = tl.zeros((BN,), tl.float32)
    for part in tl.static_range(SPLIT):
        total += tl.load(parts + (part * m + row) * n + columns, mask=columns < n, other=0.0)
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < n, other=0.0).to(tl.float32)
    tl.store(out + row * n + columns, total.to(out.dtype.element_ty), mask=columns < n)


@triton.jit
def expand(
    out,
    first,
    end,
    codes,
    scales,
    zeros,
    n,
    scale_rows,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ZEROS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Dequantizes rows [first, end) into `out`."""
    wanted = first + tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    rows = tl.minimum(wanted, end - 1)
    step = tl.program_id(1)
    tile = load_weight(
        codes, scales, zeros, 0, rows, step, n, scale_rows, K, BITS, GROUP, SPAN, ZEROS, BN, BK, out.dtype.element_ty
    )
    columns = step * BK + tl.arange(0, BK)[None, :]
    inside = (wanted < end)[:, None] & (columns < K)
    tl.store(out + (wanted - first)[:, None] * K + columns, tile, mask=inside)
