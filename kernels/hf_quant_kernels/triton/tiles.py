"""Device code that reads one tile of a packed weight, in the checkpoint's own layout."""

import triton
import triton.language as tl

NO_ZEROS = tl.constexpr(0)
INT_ZEROS = tl.constexpr(1)
FLOAT_ZEROS = tl.constexpr(2)


@triton.jit
def load_within(pointers, index, LENGTH: tl.constexpr, EVEN: tl.constexpr):
    """Zero from LENGTH on. Where the tiles fit exactly, no mask stands in the way of wide loads."""
    if EVEN:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=index < LENGTH, other=0)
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
    GROUPS: tl.constexpr = K // GROUP
    plain = load_codes(codes, expert * n + rows, step, K, BITS, BN, BK)
    values = tl.reshape(above_magic(plain), (BN, BK // SPAN, SPAN))
    groups = (step * BK + tl.arange(0, BK // SPAN)[None, :] * SPAN) // GROUP
    if GROUP == 1:  # axis 0: the rows of scales repeat
        rows = rows % scale_rows
    at = (expert * scale_rows + rows[:, None]) * GROUPS + groups
    scale = load_within(scales + at, groups, GROUPS, K % BK == 0).to(tl.float32)
    if ZEROS == NO_ZEROS:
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
