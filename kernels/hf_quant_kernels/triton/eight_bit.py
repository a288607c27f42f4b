"""The kernels for int8 and FP8 activations, which multiply on 8-bit tensor cores.

Inputs are rounded in a launch of their own, into rows of PITCH bytes: the codes, and from SCALES_AT on float32 scales.
Only experts with static scales round inside the GEMM, since each rounds the same token in its own way.

Divisions are IEEE ones. Triton's `/` is approximate, and -absmax divides to a tie, which must fall as in torch.
"""

import triton
import triton.language as tl

from .outputs import is_spare, own_rows, own_steps, peek_counter, store_sums
from .siblings import own, own_layer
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
def divide(values, scale):
    """An IEEE division of many values by few scales, in three instructions a value (Markstein's correction).

    The GPU's own takes about ten.
    """
    values = tl.minimum(tl.maximum(values, -512.0 * scale), 512.0 * scale)  # these saturate, and must not overflow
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
    peaks = tl.zeros((BK,), tl.int32)
    for step in range((GROUP + BK - 1) // BK):
        columns = step * BK + tl.arange(0, BK)
        peaks = tl.maximum(peaks, magnitudes(tl.load(source + columns, mask=columns < end, other=0.0)))
    absmax = tl.max(peaks, 0)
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
    BN: tl.constexpr, BK: tl.constexpr, BM: tl.constexpr, SPLIT: tl.constexpr, SIBLINGS: tl.constexpr,
):  # fmt: skip
    """BM input rows times BN rows of codes, over one of SPLIT parts of K. BK divides GROUP unless that is all of K.

    Where `x` is floating point it is rounded here, by its expert's static scale.
    """
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    ROUNDS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth > 8
    CODE: tl.constexpr = tl.float8e4nv if FP8 else tl.int8
    if order is not None:
        if is_spare(order, BM):
            return
    seen = peek_counter(scratch, SPLIT)
    expert, exists, pairs, live = own_rows(ids, order, m, experts, BM)
    layer, before, first = own_layer(n, BN, SIBLINGS)
    first = first.to(tl.int64)
    if SIBLINGS > 1:
        out += m.to(tl.int64) * before
        codes, scales, n = own(codes, layer, SIBLINGS), own(scales, layer, SIBLINGS), own(n, layer, SIBLINGS)
        if bias is not None:
            bias = own(bias, layer, SIBLINGS)
    weight_rows = expert * n + tile_rows(first, n, BN)
    # Rows of codes are padded to whole words.
    weight_starts = codes.to(tl.pointer_type(CODE)) + weight_rows * ((K + 3) // 4 * 4)
    starts = x + pairs // slots * (K if ROUNDS else PITCH)
    if not ROUNDS:
        x_scales = (starts + SCALES_AT).to(tl.pointer_type(tl.float32))
        x_scale = tl.load(x_scales)
    else:
        x_scale = tl.maximum(tl.load(static + expert).to(tl.float32), 1e-30) + tl.zeros((BM,), tl.float32)
    sums = tl.zeros((BN, BM), tl.float32 if FP8 else tl.int32)
    peaks = tl.zeros((BK, BM), tl.int32)
    begin, end = own_steps(K, BK, SPLIT)
    for step in range(begin, end):
        columns = step * BK + tl.arange(0, BK)
        tile = load_within(weight_starts[:, None] + columns[None, :], columns[None, :], K, K % BK == 0)
        inputs = load_inputs(starts, tl.arange(0, BK), step, K, BK)
        step_scale = x_scale
        if ROUNDS:
            peaks = tl.maximum(peaks, magnitudes(inputs))
            inputs = nearest(divide(inputs.to(tl.float32), step_scale[None, :]), FP8).to(CODE)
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
    store_sums(total, bias, out, scratch, seen, exists, pairs, live, first, n, SPLIT)
