"""The kernels for a trellis, which ../trellis.py defines. A thread decodes its own columns' rings, in registers.

A program takes TILE rows, as four bands of 16. A band fills BITS whole words of each ring, so their shifts agree.
"""

import triton
import triton.language as tl

from .. import trellis
from .fragments import joined
from .outputs import is_spare, own_rows, own_steps, peek_counter, store_sums
from .siblings import own, own_layer
from .tiles import int_to_float_biased, load_inputs, load_within
from .transforms import rotated
from .wide_gemv import BOOST, REST

TILE, LARGEST = tl.constexpr(trellis.TILE), tl.constexpr(trellis.LARGEST_VALUE)
_STATE_MASK = tl.constexpr((1 << trellis.STATE_BITS) - 1)
# Adds the two low bytes and subtracts the two high ones, in one instruction.
_SUM_BYTES = tl.constexpr(f"dp4a.u32.s32 $0, $1, 0xffff0101, {trellis.LARGEST_VALUE};")
_HELD = tl.constexpr(8)  # columns in a thread's 16 bytes


@triton.jit
def raised_value(state, MULTIPLIER: tl.constexpr, DP4A: tl.constexpr):
    """A state's value plus LARGEST, so that it is not negative."""
    product = state * MULTIPLIER
    if DP4A:
        return tl.inline_asm_elementwise(_SUM_BYTES, "=r,r", [product], tl.uint32, True, 1)
    else:
        return LARGEST + (product & 255) + (product >> 8 & 255) - (product >> 16 & 255) - (product >> 24)


@triton.jit
def decode_bands(
    words, columns, K: tl.constexpr, BK: tl.constexpr, BITS: tl.constexpr, MULTIPLIER: tl.constexpr, DP4A: tl.constexpr
):  # fmt: skip
    """A tuple with each row of a band, as raised values [bands, BK]. `words` points at the first tile."""
    EVEN: tl.constexpr = K % BK == 0
    starts, bands = words + (columns // TILE * (4 * BITS * TILE) + columns % TILE), tl.arange(0, 4)[:, None]
    loaded = ()
    for word in tl.static_range(BITS + 1):
        pointers = starts + (bands * BITS + word) % (4 * BITS) * TILE
        loaded = loaded + (load_within(pointers, columns, K, EVEN).to(tl.uint32),)  # noqa: RUF005 (Triton has no unpacking)
    rows = ()
    for row in tl.static_range(16):
        window = loaded[row * BITS // 16] | loaded[row * BITS // 16 + 1] << 16
        rows = rows + (raised_value(window >> row * BITS % 16 & _STATE_MASK, MULTIPLIER, DP4A),)  # noqa: RUF005
    return rows


@triton.jit
def as_tile(rows):
    """The values [TILE, BK] in float32."""
    BK: tl.constexpr = rows[0].shape[1]
    tile = tl.reshape(tl.permute(tl.reshape(joined(rows, 0, 1, 16), (4, BK, 16)), (0, 2, 1)), (TILE, BK))
    return int_to_float_biased(tile) - (8388608.0 + LARGEST)


@triton.jit
def band_products(rows, inputs):
    """Each thread's sums [bands, threads, 16], over REST. As in wide_gemv.py, a raised value is read as a subnormal."""
    THREADS: tl.constexpr = inputs.shape[1] // _HELD
    inputs = tl.reshape(inputs * 2.0**BOOST, (4, THREADS, _HELD))
    raised = tl.sum(inputs, 2) * (LARGEST * 2.0**-64) * 2.0**-85
    sums = ()
    for row in tl.static_range(16):
        subnormals = tl.reshape(rows[row], (4, THREADS, _HELD)).to(tl.float32, bitcast=True)
        sums = sums + (tl.sum(subnormals * inputs, 2) - raised,)  # noqa: RUF005
    return tl.reshape(joined(sums, 0, 1, 16), (4, THREADS, 16))


@triton.jit(do_not_specialize=["m", "ids"])
def trellis_gemm(
    x, out, scratch, ids, order, m,
    bias, codes, scales, tile_scales, n, slots, experts,
    K: tl.constexpr, BITS: tl.constexpr, MULTIPLIER: tl.constexpr, DP4A: tl.constexpr, BK: tl.constexpr,
    BM: tl.constexpr, SPLIT: tl.constexpr, SIBLINGS: tl.constexpr,
):  # fmt: skip
    """BM transformed input rows times TILE weight rows, over one of SPLIT parts of K. One row takes no tensor cores."""
    EVEN: tl.constexpr = K % BK == 0
    if order is not None:
        if is_spare(order, BM):
            return
    seen = peek_counter(scratch, SPLIT)
    expert, exists, pairs, live = own_rows(ids, order, m, experts, BM)
    layer, before, first = own_layer(n, TILE, SIBLINGS)
    first = first.to(tl.int64)
    if SIBLINGS > 1:
        x, out = x + m.to(tl.int64) * layer * K, out + m.to(tl.int64) * before
        codes, scales, n = own(codes, layer, SIBLINGS), own(scales, layer, SIBLINGS), own(n, layer, SIBLINGS)
        tile_scales = own(tile_scales, layer, SIBLINGS)
        if bias is not None:
            bias = own(bias, layer, SIBLINGS)
    words = codes.to(tl.pointer_type(tl.uint16)) + (expert * n + first) * (K * BITS // 16)
    tile_scales += (expert * n + first) // TILE * (K // TILE)
    starts = x + pairs // slots * K
    begin, end = own_steps(K, BK, SPLIT)
    if BM == 1:
        start = x + tl.max(pairs, 0) // slots * K
        by_thread = tl.zeros((4, BK // _HELD, 16), tl.float32)
        for step in range(begin, end):
            # Every band loads the inputs for itself, so that they land in the threads that need them.
            columns = step * BK + tl.arange(0, BK)[None, :] + tl.zeros((4, BK), tl.int32)
            inputs = load_within(start + columns, columns, K, EVEN).to(tl.float32)
            inputs *= load_within(tile_scales + columns // TILE, columns, K, EVEN).to(tl.float32)
            by_thread += band_products(decode_bands(words, columns, K, BK, BITS, MULTIPLIER, DP4A), inputs)
        sums = tl.reshape(tl.sum(by_thread, 1), (TILE, 1)) * REST
    else:
        sums = tl.zeros((TILE, BM), tl.float32)
        for step in range(begin, end):
            columns = step * BK + tl.arange(0, BK)[None, :]
            tile = as_tile(decode_bands(words, columns, K, BK, BITS, MULTIPLIER, DP4A))
            tile *= load_within(tile_scales + columns // TILE, columns, K, EVEN).to(tl.float32)
            inputs = load_inputs(starts, tl.arange(0, BK), step, K, BK)
            sums = tl.dot(tile.to(x.dtype.element_ty), inputs, sums, input_precision="ieee")
    # Both steps are linear, so each part of a split K takes them by itself.
    row_scales = tl.load(scales + expert * n + first + tl.arange(0, TILE)).to(tl.float32)
    sums = tl.trans(rotated(tl.trans(sums))) * row_scales[:, None]
    store_sums(sums, bias, out, scratch, seen, exists, pairs, live, first, n, SPLIT)


@triton.jit(do_not_specialize=["start", "end"])
def expand_trellis(
    out, start, end,
    codes, scales, tile_scales,
    K: tl.constexpr, BITS: tl.constexpr, MULTIPLIER: tl.constexpr, DP4A: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One tile of the stored matrix's rows [start, end), into `out`. BK is a tile's width."""
    first, step = start + tl.program_id(0).to(tl.int64) * TILE, tl.program_id(1)
    rows, columns = first + tl.arange(0, TILE)[:, None], step * TILE + tl.arange(0, TILE)[None, :]
    words = codes.to(tl.pointer_type(tl.uint16)) + first * (K * BITS // 16)
    tile = tl.trans(rotated(tl.trans(as_tile(decode_bands(words, columns, K, BK, BITS, MULTIPLIER, DP4A)))))
    scale = tl.load(tile_scales + first // TILE * (K // TILE) + step).to(tl.float32)
    tile *= scale * tl.load(scales + rows).to(tl.float32)
    tl.store(out + (rows - start) * K + columns, tile.to(out.dtype.element_ty))
