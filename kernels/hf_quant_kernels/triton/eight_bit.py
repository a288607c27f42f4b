"""The kernels for int8 and FP8 activations: one rounds the inputs, one multiplies on 8-bit tensor cores."""

import triton
import triton.language as tl

from .tiles import is_spare, load_within, tile_inputs


@triton.jit
def nearest(values, FP8: tl.constexpr):
    """Rounds by adding a number so large that the unwanted bits fall off, so the cast that follows is exact."""
    if FP8:
        values = tl.minimum(tl.maximum(values, -448.0), 448.0)
        power = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, 0x3C800000)
        shift = power.to(tl.float32, bitcast=True) * 1572864.0
    else:
        values = tl.minimum(tl.maximum(values, -128.0), 127.0)
        shift = 12582912.0
    return (values + shift) - shift


@triton.jit
def round_inputs(
    x, static, ids, rounded, scales, experts, K: tl.constexpr, GROUP: tl.constexpr, FP8: tl.constexpr, BK: tl.constexpr
):
    """Finds the scale of one group of one row, and rounds it. With `ids`, each row names its static scale."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * GROUP
    end = tl.minimum(first + GROUP, K)
    peaks = tl.zeros((BK,), tl.int32)
    for step in range((GROUP + BK - 1) // BK):
        columns = first + step * BK + tl.arange(0, BK)
        values = tl.load(x + row * K + columns, mask=columns < end, other=0.0).to(tl.float32)
        peaks = tl.maximum(peaks, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    peak = tl.max(peaks, 0)
    if static is None:
        scale = peak.to(tl.float32, bitcast=True) / (448.0 if FP8 else 127.5)
    elif ids is None:
        scale = tl.load(static)
    else:
        scale = tl.load(static + tl.minimum(tl.maximum(tl.load(ids + row), 0), experts - 1))
    scale = tl.maximum(scale, 1e-30)
    # A value that is not finite poisons the output, as it would a float matmul's.
    tl.store(scales + row * tl.num_programs(1) + tl.program_id(1), tl.where(peak >= 0x7F800000, float("nan"), scale))
    for step in range((GROUP + BK - 1) // BK):
        columns = first + step * BK + tl.arange(0, BK)
        values = tl.load(x + row * K + columns, mask=columns < end, other=0.0).to(tl.float32)
        tl.store(rounded + row * K + columns, nearest(values / scale, FP8).to(rounded.dtype.element_ty), columns < end)


@triton.jit(do_not_specialize=["m"])
def gemm(
    x,
    x_scales,
    bias,
    order,
    routes,
    out,
    m,
    slots,
    codes,
    scales,
    n,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FP8: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BM: tl.constexpr,
):
    """BM rounded rows times BN rows of `codes`, which are int8 or FP8. BK divides GROUP unless that is all of K."""
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    if routes is not None:
        if is_spare(routes):
            return
    expert, pairs, live = tile_inputs(order, routes, m, BM)
    wanted = tl.program_id(1).to(tl.int64) * BN + tl.arange(0, BN)
    rows = tl.minimum(wanted, n - 1)
    tokens = pairs // slots
    weight_rows = expert * n + rows
    sums = tl.zeros((BN, BM), tl.float32 if FP8 else tl.int32)
    for step in range((K + BK - 1) // BK):
        columns = step * BK + tl.arange(0, BK)
        inputs = load_within(x + tokens[None, :] * K + columns[:, None], columns[:, None], K, K % BK == 0)
        # Rows of codes are padded to whole words.
        at = codes + weight_rows[:, None] * ((K + 3) // 4 * 4) + columns[None, :]
        tile = load_within(at, columns[None, :], K, K % BK == 0)
        if not FP8:
            sums = tl.dot(tile ^ -128, inputs, sums, out_dtype=tl.int32)  # codes are stored 128 higher
        elif GROUPS == 1:
            # FP8 tensor cores keep few bits of a running sum, so each step's is added in float32.
            sums = tl.dot(tile, inputs, sums, max_num_imprecise_acc=BK)
        else:
            group = step * BK // GROUP
            scale = tl.load(scales + weight_rows * GROUPS + group).to(tl.float32)
            sums += tl.dot(tile, inputs) * scale[:, None] * tl.load(x_scales + tokens * GROUPS + group)[None, :]
    total = sums.to(tl.float32)
    if GROUPS == 1:
        total *= tl.load(scales + weight_rows).to(tl.float32)[:, None] * tl.load(x_scales + tokens)[None, :]
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[:, None]
    inside = live[None, :] & (wanted < n)[:, None]
    tl.store(out + pairs[None, :] * n + wanted[:, None], total.to(out.dtype.element_ty), mask=inside)
