"""Device code that reads a tile of a weight in the checkpoint's own layout, and dequantizes it."""

import triton
import triton.language as tl

from ..scheme import ZERO_POINTS

# Values of ZEROS. Float codes have no zero, and take the next ones.
GRIDS = (*ZERO_POINTS, "fp8", "nvfp4", "mxfp4")
INT_ZEROS = tl.constexpr(GRIDS.index("int"))
FLOAT_ZEROS = tl.constexpr(GRIDS.index("float"))
FP8_CODES = tl.constexpr(GRIDS.index("fp8"))
NVFP4_CODES = tl.constexpr(GRIDS.index("nvfp4"))


@triton.jit
def load_within(pointers, index, LENGTH: tl.constexpr, EVEN: tl.constexpr):
    """Zero from LENGTH on. Where the tiles fit exactly, no mask stands in the way of wide loads."""
    if EVEN:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=index < LENGTH, other=0.0)
    return values


@triton.jit
def load_inputs(starts, columns, step, K: tl.constexpr, BK: tl.constexpr):
    """[BK, BM] from the rows at `starts`. `columns` are those of the first step."""
    return load_within(starts[None, :] + columns[:, None] + step * BK, columns[:, None] + step * BK, K, K % BK == 0)


@triton.jit
def load_by_word(pointers, index, K: tl.constexpr, EVEN: tl.constexpr):
    """The inputs for four words of codes, [threads, a word's, 4], from `pointers` to those for the first word.

    Read a word at a time, each lands in the thread that needs it.
    """
    STEP: tl.constexpr = pointers.shape[1]
    even = tl.join(load_within(pointers, index, K, EVEN), load_within(pointers + 2 * STEP, index, K, EVEN))
    odd = tl.join(load_within(pointers + STEP, index, K, EVEN), load_within(pointers + 3 * STEP, index, K, EVEN))
    return tl.reshape(tl.join(even, odd), (pointers.shape[0], STEP, 4))


@triton.jit
def tile_rows(first, n, BN: tl.constexpr):
    """BN rows from `first` on. Past the matrix's end the last one repeats, so that no load needs a mask."""
    return tl.minimum(first + tl.arange(0, BN), n - 1)


@triton.jit
def load_words(codes, rows, index, K: tl.constexpr, BITS: tl.constexpr, BK: tl.constexpr):
    WORDS: tl.constexpr = (K * BITS + 31) // 32
    return load_within(codes + rows[:, None] * WORDS + index, index, WORDS, K % BK == 0).to(tl.uint32, bitcast=True)


@triton.jit
def load_in_chunks(
    codes, expert, first, step, n, K: tl.constexpr, BITS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """A tile's words, read 16 to a row. Four threads then share a row, as they do on tensor cores."""
    CHUNKS: tl.constexpr = BK * BITS // 512
    lines = tl.arange(0, CHUNKS * BN)
    rows = expert * n + tl.minimum(first + lines % BN, n - 1)
    index = (step * CHUNKS + lines // BN)[:, None] * 16 + tl.arange(0, 16)[None, :]
    words = tl.reshape(load_words(codes, rows, index, K, BITS, BK), (CHUNKS, BN, 16))
    return tl.reshape(tl.permute(words, (1, 0, 2)), (BN, CHUNKS * 16))


@triton.jit
def halve(fields, WIDTH: tl.constexpr, BITS: tl.constexpr):
    """Parts each run of WIDTH bits into fields of BITS, unmasked. Interleaving keeps a word's fields in the thread that
    loaded it. A shift by a broadcast range does not, and then the compiler moves each through shared memory."""
    for level in tl.static_range(1, 6):
        if WIDTH >> level >= BITS:
            fields = tl.interleave(fields, fields >> (WIDTH >> level))
    return fields


@triton.jit
def load_straddling(codes, rows, step, K: tl.constexpr, BITS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Unmasked fields [BN, BK], for the widths at which a code may lie across two words."""
    # 32 codes fill BITS words.
    first = (step * (BK // 32) + tl.arange(0, BK // 32)[None, :]) * BITS
    if BITS == 3:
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
    return tl.reshape(spread, (BN, BK))


@triton.jit
def opaque_constant(VALUE: tl.constexpr, n):
    """VALUE, in a way that the compiler cannot see through. An AND and an OR are one instruction if only one of their
    operands is a literal."""
    return tl.where(n > 0, VALUE, 0).to(tl.uint32)


@triton.jit
def int_to_float_biased(integers):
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
def in_spans(tile, SPAN: tl.constexpr):
    """[BN, BK] as [BN, spans, SPAN], over which a scale or zero broadcasts in whatever layout the tile has."""
    return tl.reshape(tile, (tile.shape[0], tile.shape[1] // SPAN, SPAN))


@triton.jit
def dequantize_pairs(words, zero, scale, n, BITS: tl.constexpr, SPAN: tl.constexpr):
    """Two codes that are 16 bits apart become two 16-bit floats at once."""
    DTYPE: tl.constexpr = scale.dtype
    BN: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    BK: tl.constexpr = WORDS * 32 // BITS
    # The float whose last bit counts 1. A code in its mantissa is added to it.
    MAGIC: tl.constexpr = 0x6400 if DTYPE == tl.float16 else 0x4300
    pairs = halve(words, 16, BITS) & (((1 << BITS) - 1) * 0x10001) | opaque_constant(MAGIC * 0x10001, n)
    halves = tl.permute(tl.reshape(tl.join(pairs, pairs >> 16), (BN, WORDS, 16 // BITS, 2)), (0, 1, 3, 2))
    values = tl.reshape(halves, (BN, BK)).to(tl.uint16).to(DTYPE, bitcast=True)
    offset = (zero | MAGIC).to(tl.uint16).to(DTYPE, bitcast=True)
    return tl.reshape((in_spans(values, SPAN) - offset[:, :, None]) * scale[:, :, None], (BN, BK))


@triton.jit
def load_weight(
    codes, scales, zeros, expert, first, step, n, scale_rows,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, ZEROS: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, DTYPE: tl.constexpr, PAIRS: tl.constexpr = False, CHUNKED: tl.constexpr = False,
):  # fmt: skip
    """A dequantized tile: BN rows from `first` (an int64), and columns [step * BK, (step + 1) * BK).

    Each run of SPAN columns has one scale.
    """
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    rows = tile_rows(first, n, BN)
    if GROUPS == 1 and K % BK == 0:
        groups = tl.zeros((1, 1), tl.int32)  # the same at every step, so it is loaded once
    else:
        groups = (step * BK + tl.arange(0, BK // SPAN)[None, :] * SPAN) // GROUP
    grid_rows = rows % scale_rows if GROUP == 1 else rows  # on axis 0 the rows of scales repeat
    at = (expert * scale_rows + grid_rows[:, None]) * GROUPS + groups
    if ZEROS >= NVFP4_CODES:  # `zeros` points at the block scales
        block = load_within(zeros + at, groups, GROUPS, K % BK == 0).to(tl.uint32)
        if ZEROS == NVFP4_CODES:
            scale = (block << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        else:
            scale = (block << 23).to(tl.float32, bitcast=True)
        scale *= tl.load(scales + expert * scale_rows + grid_rows[:, None]).to(tl.float32)
    else:
        scale = load_within(scales + at, groups, GROUPS, K % BK == 0)
    if ZEROS == INT_ZEROS:
        zero = load_zeros(zeros, expert, grid_rows, groups, scale_rows, GROUPS, BITS, K % BK == 0)
    else:
        zero = tl.full(scale.shape, 1 << (BITS - 1), tl.uint32)
    if CHUNKED:
        words = load_in_chunks(codes, expert, first, step, n, K, BITS, BN, BK)
    elif 32 % BITS == 0:
        index = step * (BK * BITS // 32) + tl.arange(0, BK * BITS // 32)[None, :]
        words = load_words(codes, expert * n + rows, index, K, BITS, BK)
    if PAIRS:
        tile = dequantize_pairs(words, zero, scale, n, BITS, SPAN)
    else:
        if 32 % BITS == 0:
            fields = halve(words, 32, BITS)
        else:
            fields = load_straddling(codes, expert * n + rows, step, K, BITS, BN, BK)
        plain = in_spans(fields & opaque_constant((1 << BITS) - 1, n), SPAN)
        wide_scale = scale.to(tl.float32)
        if ZEROS == FP8_CODES:
            # Moved into a half's places, an e4m3 code is its value over 256. This needs no FP8 unit.
            shifted = (((plain & 0x80) << 8) | ((plain & 0x7F) << 7)).to(tl.uint16)
            wide, wide_scale = shifted.to(tl.float16, bitcast=True).to(tl.float32), wide_scale * 256.0
        elif ZEROS >= NVFP4_CODES:
            # Likewise, an e2m1 code is its value over 2 ** 14.
            shifted = (((plain & 8) << 12) | ((plain & 7) << 9)).to(tl.uint16)
            wide, wide_scale = shifted.to(tl.float16, bitcast=True).to(tl.float32), wide_scale * 16384.0
        elif ZEROS == FLOAT_ZEROS:
            float_zero = load_within(zeros + at, groups, GROUPS, K % BK == 0).to(tl.float32)
            wide = (int_to_float_biased(plain) - 8388608.0) - float_zero[:, :, None]
        else:
            wide = int_to_float_biased(plain) - int_to_float_biased(zero)[:, :, None]
        tile = tl.reshape((wide * wide_scale[:, :, None]).to(DTYPE), (BN, BK))
    return tile
