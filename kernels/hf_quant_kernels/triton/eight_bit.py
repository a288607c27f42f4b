"""The kernels for int8 and FP8 activations, which multiply on 8-bit tensor cores.

A few rows are rounded inside the GEMM, so that a decoding step is one launch. Each of its programs would repeat that
work, so many rows are rounded beforehand, into rows of PITCH bytes: the codes, and from SCALES_AT on float32 scales.

Divisions are IEEE ones. Triton's `/` is approximate, and -absmax divides to a tie, which must fall as in torch.
"""

import triton
import triton.language as tl

from .outputs import is_spare, own_rows, own_steps, peek_counter, store_sums
from .tiles import load_inputs, load_within, tile_rows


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
def divide(values, scale, UNBOUNDED: tl.constexpr):
    """An IEEE division of many values by few scales, in three instructions a value (Markstein's correction).

    The GPU's own takes about ten, and far more for a zero, which every row that only fills a tile is.
    """
    if UNBOUNDED:  # these saturate in any case, and must not overflow
        values = tl.minimum(tl.maximum(values, -512.0 * scale), 512.0 * scale)
    inverse = tl.div_rn(1.0, scale)
    guess = values * inverse
    return tl.fma(tl.fma(-guess, scale, values), inverse, guess)


@triton.jit
def magnitudes(values):
    """As integers, among which a NaN is the largest."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(absmax, FP8: tl.constexpr):
    return tl.maximum(tl.div_rn(absmax.to(tl.float32, bitcast=True), 448.0 if FP8 else 127.5), 1e-30)


@triton.jit
def poisoned(scale, absmax):
    """An input that is not finite must reach the output, as it would a float matmul's."""
    return tl.where(absmax >= 0x7F800000, float("nan"), scale)


@triton.jit
def row_absmax(starts, end, LENGTH: tl.constexpr, BK: tl.constexpr):
    """The largest magnitude among the first `end` values of each row. `end` is at most LENGTH."""
    peaks = tl.zeros((starts.shape[0], BK), tl.int32)
    for step in range((LENGTH + BK - 1) // BK):
        columns = step * BK + tl.arange(0, BK)[None, :]
        peaks = tl.maximum(peaks, magnitudes(tl.load(starts[:, None] + columns, mask=columns < end, other=0.0)))
    return tl.max(peaks, 1)


@triton.jit
def round_inputs(
    x, rounded, static,
    K: tl.constexpr, GROUP: tl.constexpr, FP8: tl.constexpr, PITCH: tl.constexpr, SCALES_AT: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    """Finds the scale of one group of one row, and rounds it."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * GROUP
    end = tl.minimum(GROUP, K - first)
    source, target = x + row * K + first, rounded + row * PITCH
    absmax = tl.max(row_absmax(source + tl.zeros((1,), tl.int32), end, GROUP, BK), 0)
    if static is None:
        scale = scale_for(absmax, FP8)
    else:
        scale = tl.maximum(tl.load(static).to(tl.float32), 1e-30)
    tl.store((target + SCALES_AT).to(tl.pointer_type(tl.float32)) + tl.program_id(1), poisoned(scale, absmax))
    for step in range((GROUP + BK - 1) // BK):
        columns = step * BK + tl.arange(0, BK)
        values = tl.load(source + columns, mask=columns < end, other=0.0).to(tl.float32)
        tl.store(
            target + first + columns, nearest(tl.div_rn(values, scale), FP8).to(rounded.dtype.element_ty), columns < end
        )


@triton.jit(do_not_specialize=["m", "ids"])
def gemm_8bit(
    x, out, scratch, ids, order, m,
    bias, codes, scales, static, n, slots, experts,
    K: tl.constexpr, GROUP: tl.constexpr, FP8: tl.constexpr, PITCH: tl.constexpr, SCALES_AT: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, BM: tl.constexpr, SPLIT: tl.constexpr, ONE_ROW: tl.constexpr,
):  # fmt: skip
    """BM input rows times BN rows of codes, over one of SPLIT parts of K. BK divides GROUP unless that is all of K.

    Where `x` is floating point it is rounded here, and then BK is GROUP unless that is all of K.
    """
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    ROUNDS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth > 8
    CODE: tl.constexpr = tl.float8e4nv if FP8 else tl.int8
    if order is not None:
        if is_spare(order, BM):
            return
    seen = peek_counter(scratch, SPLIT)
    expert, exists, pairs, live = own_rows(ids, order, m, experts, BM)
    weight_rows = expert * n + tile_rows(tl.program_id(1).to(tl.int64) * BN, n, BN)
    # Rows of codes are padded to whole words.
    weight_starts = codes.to(tl.pointer_type(CODE)) + weight_rows * ((K + 3) // 4 * 4)
    starts = x + pairs // slots * (K if ROUNDS else PITCH)
    if not ROUNDS:
        x_scales = (starts + SCALES_AT).to(tl.pointer_type(tl.float32))
        x_scale = tl.load(x_scales)
    elif static is not None:
        x_scale = tl.maximum(tl.load(static + expert).to(tl.float32), 1e-30) + tl.zeros((BM,), tl.float32)
    elif GROUPS > 1:
        x_scale = tl.zeros((BM,), tl.float32)  # found at each step
    elif ONE_ROW:
        only = x + tl.max(pairs, 0) // slots * K + tl.zeros((1,), tl.int32)
        x_scale = scale_for(tl.max(row_absmax(only, K, K, 4096), 0), FP8) + tl.zeros((BM,), tl.float32)
    else:
        x_scale = scale_for(row_absmax(starts, K, K, 4096 // BM), FP8)
    sums = tl.zeros((BN, BM), tl.float32 if FP8 else tl.int32)
    peaks = tl.zeros((BK, BM), tl.int32)
    begin, end = own_steps(K, BK, SPLIT)
    for step in range(begin, end):
        columns = step * BK + tl.arange(0, BK)
        tile = load_within(weight_starts[:, None] + columns[None, :], columns[None, :], K, K % BK == 0)
        inputs = load_inputs(starts, live, step, K, BK)
        step_scale = x_scale
        if ROUNDS:
            peaks = tl.maximum(peaks, magnitudes(inputs))
            if GROUPS > 1 and static is None:
                step_scale = scale_for(tl.max(magnitudes(inputs), 0), FP8)
            inputs = nearest(divide(inputs.to(tl.float32), step_scale[None, :], static is not None), FP8).to(CODE)
        elif GROUPS > 1:
            step_scale = tl.load(x_scales + step * BK // GROUP)
        if not FP8:
            sums = tl.dot(tile ^ -128, inputs, sums, out_dtype=tl.int32)  # codes are stored 128 higher
        elif GROUPS == 1:
            # FP8 tensor cores keep few bits of a running sum, so each step's is added in float32.
            sums = tl.dot(tile, inputs, sums, max_num_imprecise_acc=BK)
        else:
            scale = tl.load(scales + weight_rows * GROUPS + step * BK // GROUP).to(tl.float32)
            sums += tl.dot(tile, inputs) * scale[:, None] * step_scale[None, :]
    total = sums.to(tl.float32)
    if GROUPS == 1:
        total *= tl.load(scales + weight_rows).to(tl.float32)[:, None] * x_scale[None, :]
    if ROUNDS:
        total = poisoned(total, tl.max(peaks, 0)[None, :])
    store_sums(total, bias, out, scratch, seen, exists, pairs, live, m, n, SPLIT)
