"""Device code that finds a program's tile, and reads it in the checkpoint's own layout."""

import triton
import triton.language as tl

NO_ZEROS = tl.constexpr(0)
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
def load_codes(codes, rows, step, K: tl.constexpr, BITS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Columns [step * BK, (step + 1) * BK) of `rows`, as uint32 [BN, BK]."""
    WORDS: tl.constexpr = (K * BITS + 31) // 32
    starts = codes + rows[:, None] * WORDS
    if 32 % BITS == 0:
        index = step * (BK * BITS // 32) + tl.arange(0, BK * BITS // 32)[None, :]
        words = load_within(starts + index, index, WORDS, K % BK == 0).to(tl.uint32, bitcast=True)
        spread = words[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS).to(tl.uint32)[None, None, :]
    else:
        # 32 codes fill BITS words, and a code may straddle two of them.
        spread = tl.zeros((BN, BK // 32, 32), tl.uint32)
        for word in tl.static_range(BITS):
            index = (step * (BK // 32) + tl.arange(0, BK // 32)[None, :]) * BITS + word
            words = load_within(starts + index, index, WORDS, K % BK == 0).to(tl.uint32, bitcast=True)[:, :, None]
            shift = tl.arange(0, 32)[None, None, :] * BITS - 32 * word
            moved = tl.where(shift >= 0, words >> (shift & 31).to(tl.uint32), words << (-shift & 31).to(tl.uint32))
            spread |= tl.where((shift > -BITS) & (shift < 32), moved, 0).to(tl.uint32)
    return tl.reshape(spread & ((1 << BITS) - 1), (BN, BK))


@triton.jit
def above_magic(integers):
    """2 ** 23 + integers, as float32. An OR is several times cheaper than a conversion."""
    return (integers | 0x4B000000).to(tl.float32, bitcast=True)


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
):
    """A dequantized float32 [BN, BK] tile. `rows` are int64 and all exist. SPAN divides both GROUP and BK."""
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    plain = load_codes(codes, expert * n + rows, step, K, BITS, BN, BK)
    if ZEROS == FP8_CODES:
        # Moved into a half's places, an e4m3 code is its value over 256. This needs no FP8 unit.
        halves = (((plain & 0x80) << 8) | ((plain & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        values = tl.reshape(halves.to(tl.float32), (BN, BK // SPAN, SPAN))
    else:
        values = tl.reshape(above_magic(plain), (BN, BK // SPAN, SPAN))
    groups = (step * BK + tl.arange(0, BK // SPAN)[None, :] * SPAN) // GROUP
    if GROUP == 1:  # axis 0: the rows of scales repeat
        rows = rows % scale_rows
    at = (expert * scale_rows + rows[:, None]) * GROUPS + groups
    scale = load_within(scales + at, groups, GROUPS, K % BK == 0).to(tl.float32)
    if ZEROS == FP8_CODES:
        scale *= 256.0
    elif ZEROS == NO_ZEROS:
        values -= 8388608.0 + (1 << (BITS - 1))
    elif ZEROS == FLOAT_ZEROS:
        values = (values - 8388608.0) - load_within(zeros + at, groups, GROUPS, K % BK == 0).to(tl.float32)[:, :, None]
    else:
        first_bit = rows[:, None] * BITS
        column = zeros + expert * ((scale_rows * BITS + 31) // 32) * GROUPS + groups
        shift = (first_bit & 31).to(tl.uint32)
        low = load_within(column + (first_bit >> 5) * GROUPS, groups, GROUPS, K % BK == 0)
        zero = low.to(tl.uint32, bitcast=True) >> shift
        if 32 % BITS != 0:
            high = load_within(column + ((first_bit + BITS - 1) >> 5) * GROUPS, groups, GROUPS, K % BK == 0)
            zero |= (high.to(tl.uint32, bitcast=True) << 1) << (31 - shift)  # in two steps: 32 is no valid shift
        values -= above_magic(zero & ((1 << BITS) - 1))[:, :, None]
    return tl.reshape(values * scale[:, :, None], (BN, BK))


@triton.jit
def is_spare(plan):
    return tl.load(plan + 3 * tl.program_id(0) + 1) >= tl.load(plan + 3 * tl.program_id(0) + 2)


@triton.jit
def tile_inputs(order, plan, m, BM: tl.constexpr):
    """This program's expert, its BM output rows (the last one repeated to fill), and which of those are real.

    For experts, a row of `plan` holds a tile's expert and the range of `order` that lists its output rows.
    """
    if plan is not None:
        expert = tl.load(plan + 3 * tl.program_id(0))
        places = tl.load(plan + 3 * tl.program_id(0) + 1) + tl.arange(0, BM)
        end = tl.load(plan + 3 * tl.program_id(0) + 2)
        live = places < end
        pairs = tl.load(order + tl.minimum(places, end - 1))
    else:
        expert = tl.zeros((), tl.int64)
        pairs = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
        live = pairs < m
        pairs = tl.minimum(pairs, m - 1)
    return expert, pairs, live
