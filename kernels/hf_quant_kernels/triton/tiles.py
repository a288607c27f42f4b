"""Device code that finds a program's tile, and reads it in the checkpoint's own layout."""

import triton
import triton.language as tl

# Values of ZEROS, where 0 means none.
INT_ZEROS = tl.constexpr(1)
FLOAT_ZEROS = tl.constexpr(2)
FP8_CODES = tl.constexpr(3)


@triton.jit
def load_within(pointers, index, LENGTH: tl.constexpr, EVEN: tl.constexpr):
    """Zero from LENGTH on. Where the tiles fit exactly, no mask stands in the way of wide loads."""
    if EVEN:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=index < LENGTH, other=0.0)
    return values


@triton.jit
def load_words(codes, rows, index, K: tl.constexpr, BITS: tl.constexpr, BK: tl.constexpr):
    WORDS: tl.constexpr = (K * BITS + 31) // 32
    return load_within(codes + rows[:, None] * WORDS + index, index, WORDS, K % BK == 0).to(tl.uint32, bitcast=True)


@triton.jit
def halve(fields, WIDTH: tl.constexpr, BITS: tl.constexpr):
    """Parts each run of WIDTH bits into fields of BITS, unmasked. Interleaving keeps a word's fields in the thread that
    loaded it. A shift by a broadcast range does not, and then the compiler moves each through shared memory."""
    for level in tl.static_range(1, 6):
        if WIDTH >> level >= BITS:
            fields = tl.interleave(fields, fields >> (WIDTH >> level))
    return fields


@triton.jit
def load_codes(codes, rows, step, n, K: tl.constexpr, BITS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Columns [step * BK, (step + 1) * BK) of `rows`, as uint32 [BN, BK]."""
    # 32 codes fill BITS words.
    first = (step * (BK // 32) + tl.arange(0, BK // 32)[None, :]) * BITS
    if 32 % BITS == 0:
        index = step * (BK * BITS // 32) + tl.arange(0, BK * BITS // 32)[None, :]
        spread = halve(load_words(codes, rows, index, K, BITS, BK), 32, BITS)
    elif BITS == 3:
        low = load_words(codes, rows, first, K, BITS, BK)
        middle = load_words(codes, rows, first + 1, K, BITS, BK)
        high = load_words(codes, rows, first + 2, K, BITS, BK)
        even, odd = tl.interleave(low, middle >> 16 | high << 16), tl.interleave(low >> 24 | middle << 8, high >> 8)
        spread = halve(tl.interleave(even, odd), 24, BITS)
    else:
        spread = tl.zeros((BN, BK // 32, 32), tl.uint32)
        for word in tl.static_range(BITS):
            words = load_words(codes, rows, first + word, K, BITS, BK)[:, :, None]
            shift = tl.arange(0, 32)[None, None, :] * BITS - 32 * word
            moved = tl.where(shift >= 0, words >> (shift & 31).to(tl.uint32), words << (-shift & 31).to(tl.uint32))
            spread |= tl.where((shift > -BITS) & (shift < 32), moved, 0).to(tl.uint32)
    return tl.reshape(spread & hidden((1 << BITS) - 1, n), (BN, BK))


@triton.jit
def hidden(VALUE: tl.constexpr, n):
    """VALUE, in a way that the compiler cannot see through. An AND and an OR are one instruction if only one of their
    operands is a literal."""
    return tl.where(n > 0, VALUE, 0).to(tl.uint32)


@triton.jit
def above_magic(integers):
    """2 ** 23 + integers, as float32. An OR is several times cheaper than a conversion."""
    return (integers | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def load_zeros(zeros, expert, rows, groups, scale_rows, GROUPS: tl.constexpr, BITS: tl.constexpr, EVEN: tl.constexpr):
    """Integer zeros, as uint32 [rows, groups]."""
    first_bit = rows[:, None] * BITS
    column = zeros + expert * ((scale_rows * BITS + 31) // 32) * GROUPS + groups
    shift = (first_bit & 31).to(tl.uint32)
    zero = load_within(column + (first_bit >> 5) * GROUPS, groups, GROUPS, EVEN).to(tl.uint32, bitcast=True) >> shift
    if 32 % BITS != 0:
        high = load_within(column + ((first_bit + BITS - 1) >> 5) * GROUPS, groups, GROUPS, EVEN)
        zero |= (high.to(tl.uint32, bitcast=True) << 1) << (31 - shift)  # in two steps: 32 is no valid shift
    return zero & ((1 << BITS) - 1)


@triton.jit
def across(values, SPAN: tl.constexpr):
    """Repeats each column SPAN times."""
    if values.shape[1] > 1:
        for level in tl.static_range(10):
            if SPAN >> level > 1:
                values = tl.interleave(values, values)
    return values


@triton.jit
def load_weight(
    codes,
    scales,
    zeros,
    expert,
    rows,
    step,
    n,
    scale_rows,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ZEROS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """A dequantized [BN, BK] tile. `rows` are int64 and all exist. SPAN divides both GROUP and BK."""
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    groups = (step * BK + tl.arange(0, BK // SPAN)[None, :] * SPAN) // GROUP
    grid_rows = rows % scale_rows if GROUP == 1 else rows  # on axis 0 the rows of scales repeat
    at = (expert * scale_rows + grid_rows[:, None]) * GROUPS + groups
    scale = load_within(scales + at, groups, GROUPS, K % BK == 0)
    if ZEROS == INT_ZEROS:
        zero = load_zeros(zeros, expert, grid_rows, groups, scale_rows, GROUPS, BITS, K % BK == 0)
    else:
        zero = tl.full(scale.shape, 1 << (BITS - 1), tl.uint32)
    # A code must fit below the magic number's leading bit, and the product must round as the reference's does.
    FITS: tl.constexpr = 32 % BITS == 0 and BITS <= DTYPE.fp_mantissa_width and DTYPE.primitive_bitwidth == 16
    if FITS and ZEROS <= INT_ZEROS and scale.dtype == DTYPE:
        # Two codes that are 16 bits apart become two halves at once, and are then computed on as a pair.
        MAGIC: tl.constexpr = 0x6400 if DTYPE == tl.float16 else 0x4300
        index = step * (BK * BITS // 32) + tl.arange(0, BK * BITS // 32)[None, :]
        fields = halve(load_words(codes, expert * n + rows, index, K, BITS, BK), 16, BITS)
        pairs = fields & (((1 << BITS) - 1) * 0x10001) | hidden(MAGIC * 0x10001, n)
        halves = tl.reshape(tl.join(pairs, pairs >> 16), (BN, BK * BITS // 32, 16 // BITS, 2))
        values = tl.reshape(tl.permute(halves, (0, 1, 3, 2)), (BN, BK)).to(tl.uint16).to(DTYPE, bitcast=True)
        tile = (values - across((zero | MAGIC).to(tl.uint16).to(DTYPE, bitcast=True), SPAN)) * across(scale, SPAN)
    else:
        plain = load_codes(codes, expert * n + rows, step, n, K, BITS, BN, BK)
        wide_scale = scale.to(tl.float32)
        if ZEROS == FP8_CODES:
            # Moved into a half's places, an e4m3 code is its value over 256. This needs no FP8 unit.
            shifted = (((plain & 0x80) << 8) | ((plain & 0x7F) << 7)).to(tl.uint16)
            wide, wide_scale = shifted.to(tl.float16, bitcast=True).to(tl.float32), wide_scale * 256.0
        elif ZEROS == FLOAT_ZEROS:
            float_zero = load_within(zeros + at, groups, GROUPS, K % BK == 0).to(tl.float32)
            wide = (above_magic(plain) - 8388608.0) - across(float_zero, SPAN)
        else:
            wide = above_magic(plain) - across(above_magic(zero), SPAN)
        tile = (wide * across(wide_scale, SPAN)).to(DTYPE)
    return tile


@triton.jit
def is_spare(routes):
    return tl.load(routes + 3 * tl.program_id(0) + 1) >= tl.load(routes + 3 * tl.program_id(0) + 2)


@triton.jit
def tile_inputs(order, routes, m, BM: tl.constexpr):
    """This program's expert, its BM output rows (the last one repeated to fill), and which of those are real.

    For experts, a row of `routes` holds a tile's expert and the range of `order` that lists its output rows.
    """
    if routes is not None:
        expert = tl.load(routes + 3 * tl.program_id(0))
        places = tl.load(routes + 3 * tl.program_id(0) + 1) + tl.arange(0, BM)
        end = tl.load(routes + 3 * tl.program_id(0) + 2)
        live = places < end
        pairs = tl.load(order + tl.minimum(places, end - 1))
    else:
        expert = tl.zeros((), tl.int64)
        pairs = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
        live = pairs < m
        pairs = tl.minimum(pairs, m - 1)
    return expert, pairs, live
