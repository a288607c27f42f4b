"""The GEMV for integer codes of which 16 bytes share a scale. A weight costs one AND and one multiply-add.

A code that is masked and left in its place is already a float32: a subnormal, whose value is the integer times
2 ** -149. GPUs multiply those at full speed. The inputs are scaled by powers of two to make up for each code's place.
The zero point and the scale are applied once, to the sum over a thread's 16 bytes.
"""

import triton
import triton.language as tl

from .siblings import own, own_layer
from .tiles import FLOAT_ZEROS, INT_ZEROS, int_to_float_biased, load_by_word, load_within

# Inputs are raised by 2 ** BOOST, so that magnitudes from 1e-15 to 1e15 keep float32's precision.
BOOST = tl.constexpr(75)
REST = tl.constexpr(2.0 ** (149 - 75))


@triton.jit
def load_grid(
    grid, column, ROWS: tl.constexpr, THREADS: tl.constexpr, HELD: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr
):
    """Each thread's scales or zeros, [ROWS, THREADS]. Read as one line, they too land where they are needed."""
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    line = tl.arange(0, ROWS * THREADS)
    groups = (column + line % THREADS * HELD) // GROUP
    values = load_within(grid + groups + line // THREADS * GROUPS, groups, GROUPS, K % (THREADS * HELD) == 0)
    return tl.reshape(values, (ROWS, THREADS))


@triton.jit
def pick(values, INDEX: tl.constexpr):
    """values[:, :, INDEX], which Triton can only do by halves."""
    for level in tl.static_range(4):
        if values.shape[2] > 1:
            even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // 2, 2)))
            if INDEX >> level & 1:
                values = odd
            else:
                values = even
    return tl.reshape(values, (values.shape[0], values.shape[1]))


@triton.jit
def add_code(sums, words, inputs, INDEX: tl.constexpr, BITS: tl.constexpr):
    """Adds one code of each word times its input, over REST."""
    # A float32 is proportional to its bits up to the 24th, so the top byte must move down.
    SHIFT: tl.constexpr = 8 if INDEX * BITS >= 24 else 0
    PLACE: tl.constexpr = INDEX * BITS - SHIFT
    subnormals = ((words >> SHIFT) & (((1 << BITS) - 1) << PLACE)).to(tl.float32, bitcast=True)
    return sums + subnormals * (pick(inputs, INDEX) * 2.0 ** (BOOST - PLACE))[None, :, :]


@triton.jit(do_not_specialize=["ids"])
def wide_gemv(
    x, out, ids,
    bias, codes, scales, zeros, n, scale_rows, slots, experts,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    SIBLINGS: tl.constexpr, OWN_INPUTS: tl.constexpr,
):  # fmt: skip
    """One input row times BN weight rows, where BN divides n. With `ids`, each output row names its expert."""
    HELD: tl.constexpr = 128 // BITS  # codes in a thread's 16 bytes
    THREADS: tl.constexpr = BK // HELD
    WORDS: tl.constexpr = K * BITS // 32
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    ZERO_WORDS: tl.constexpr = (BN * BITS + 31) // 32
    EVEN: tl.constexpr = K % BK == 0
    pair = tl.program_id(0).to(tl.int64)
    layer, before, first = own_layer(n, BN, SIBLINGS)
    if SIBLINGS > 1:
        out += tl.num_programs(0) * before
        if OWN_INPUTS:
            x += tl.num_programs(0) * layer * K
        codes, scales, n = own(codes, layer, SIBLINGS), own(scales, layer, SIBLINGS), own(n, layer, SIBLINGS)
        scale_rows = n
        if zeros is not None:
            zeros = own(zeros, layer, SIBLINGS)
        if bias is not None:
            bias = own(bias, layer, SIBLINGS)
    rows = first + tl.arange(0, BN)
    expert = tl.zeros((), tl.int64)
    if ids is not None:
        named = tl.load(ids + pair)
        expert = tl.minimum(tl.maximum(named, 0), experts - 1)
    x += pair // slots * K
    codes += (expert * n + first) * WORDS
    scales += (expert * scale_rows + first) * GROUPS
    if ZEROS == INT_ZEROS:
        zeros += (expert * ((scale_rows * BITS + 31) // 32) + first * BITS // 32) * GROUPS
    elif ZEROS == FLOAT_ZEROS:
        zeros += (expert * scale_rows + first) * GROUPS
    sums = tl.zeros((BN, THREADS), tl.float32)
    for column in tl.range(0, K, BK, num_stages=1):
        index = tl.multiple_of(column // (32 // BITS) + tl.arange(0, 4 * THREADS)[None, :], (1, 4))
        words = load_within(codes + index + tl.arange(0, BN)[:, None] * WORDS, index, WORDS, EVEN)
        words = tl.reshape(words.to(tl.uint32, bitcast=True), (BN, THREADS, 4))
        at = (column + tl.arange(0, THREADS) * HELD)[:, None] + tl.arange(0, 32 // BITS)[None, :]
        inputs = tl.permute(load_by_word(x + at, at, K, EVEN), (0, 2, 1)).to(tl.float32)
        scale = load_grid(scales, column, BN, THREADS, HELD, K, GROUP).to(tl.float32)
        if ZEROS == INT_ZEROS:
            packed = load_grid(zeros, column, ZERO_WORDS, THREADS, HELD, K, GROUP)
            shifts = tl.reshape((rows * BITS) & 31, (ZERO_WORDS, BN // ZERO_WORDS, 1))
            zero = tl.reshape(
                int_to_float_biased((packed[:, None, :] >> shifts) & ((1 << BITS) - 1)) - 8388608.0, sums.shape
            )
        elif ZEROS == FLOAT_ZEROS:
            zero = load_grid(zeros, column, BN, THREADS, HELD, K, GROUP).to(tl.float32)
        else:
            zero = 1 << (BITS - 1)
        products = tl.full((BN, THREADS, 4), -0.0, tl.float32)  # adding to this zero costs nothing
        for code in tl.static_range(32 // BITS):
            products = add_code(products, words, inputs, code, BITS)
        sums += (tl.sum(products, 2) * REST - zero * tl.sum(tl.sum(inputs, 2), 1)[None, :]) * scale
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    if ids is not None:
        total = tl.where(named == expert, total, 0.0)
    tl.store(out + pair * n + rows, total.to(out.dtype.element_ty))
