"""The GEMM for a few rows. Each warp takes its own slices of K, so the loop needs no shared memory and no barrier.

Every value is loaded by the thread whose part of a tensor-core operand it is. A matmul does not care about the order
of its columns, so they are only renumbered, as in fragments.py.
"""

import triton
import triton.language as tl

from .tiles import dequantize_pairs, load_by_word, load_within


@triton.jit
def by_warp(lines, WARPS: tl.constexpr):
    """[lines, width] as [WARPS, rows, width]. A load deals out 8 lines to each warp in turn."""
    parts = tl.reshape(lines, (lines.shape[0] // (8 * WARPS), WARPS, 8, lines.shape[1]))
    return tl.reshape(tl.permute(parts, (1, 0, 2, 3)), (WARPS, lines.shape[0] // WARPS, lines.shape[1]))


@triton.jit
def places(ROWS: tl.constexpr, WARPS: tl.constexpr, WIDTH: tl.constexpr):
    """For a load of WIDTH values a line: each one's row, and its place among the warps' lines for that row."""
    flat = tl.arange(0, ROWS * WARPS * WIDTH)
    line = flat // WIDTH
    return line // (8 * WARPS) * 8 + line % 8, line // 8 % WARPS * WIDTH + flat % WIDTH


@triton.jit
def load_inputs(x, column, m, K: tl.constexpr, BM: tl.constexpr, WARPS: tl.constexpr):
    """A line of 128 for each row and warp. Each word's columns are in the order that `dequantize_pairs` gives."""
    rows, threads = places(BM, WARPS, 4)
    start = column + 32 * threads
    pointers = x + (rows * K + start)[:, None] + tl.arange(0, 8)[None, :]
    inputs = load_by_word(pointers, tl.where(rows < m, start, K)[:, None], K, False)
    by_word = tl.permute(tl.reshape(inputs, (BM * WARPS * 4, 2, 4, 4)), (0, 3, 2, 1))
    return tl.reshape(by_word, (BM * WARPS, 128))


@triton.jit
def as_operand(tile, RUN: tl.constexpr):
    """Deals the 32 columns that each of four threads holds out in runs, as the tensor cores take them."""
    parts = tl.reshape(tile, (tile.shape[0], tile.shape[1], 4, 32 // RUN, RUN))
    return tl.reshape(tl.permute(parts, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def load_weights(
    codes, scales, zeros, column, n, K: tl.constexpr, GROUP: tl.constexpr, BN: tl.constexpr, WARPS: tl.constexpr
):
    """A line of 128 for each row and warp, dequantized."""
    WORDS: tl.constexpr = K // 8
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    EVEN: tl.constexpr = K % (128 * WARPS) == 0
    line_rows, slices = places(BN, WARPS, 1)
    index = tl.multiple_of(column // 8 + slices * 16, 16)[:, None] + tl.arange(0, 16)[None, :]
    words = load_within(codes + line_rows[:, None] * WORDS + index, index, WORDS, EVEN).to(tl.uint32, bitcast=True)
    rows, threads = places(BN, WARPS, 4)
    groups = (column + 32 * threads) // GROUP
    scale = load_within(scales + rows * GROUPS + groups, groups, GROUPS, EVEN)
    if zeros is None:
        zero = tl.full(rows.shape, 8, tl.uint32)
    else:
        packed = load_within(zeros + rows // 8 * GROUPS + groups, groups, GROUPS, EVEN)
        zero = ((packed >> (rows % 8 * 4)) & 15).to(tl.uint32)
    return dequantize_pairs(
        words, tl.reshape(zero, (BN * WARPS, 4)), tl.reshape(scale, (BN * WARPS, 4)), n, 4, 32, False
    )


@triton.jit(do_not_specialize=["m"])
def sliced_gemm(
    x, out, m,
    bias, codes, scales, zeros, n,
    K: tl.constexpr, GROUP: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr, RUN: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """Up to BM input rows times BN rows of 4-bit codes. A step gives each warp 128 columns, and each thread 32."""
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    first = tl.program_id(0).to(tl.int64) * BN
    codes += first * (K // 8)
    scales += first * GROUPS
    if zeros is not None:
        zeros += first // 8 * GROUPS
    sums = tl.zeros((WARPS, BN, BM), tl.float32)
    for column in range(0, K, 128 * WARPS):
        tile = as_operand(by_warp(load_weights(codes, scales, zeros, column, n, K, GROUP, BN, WARPS), WARPS), RUN)
        inputs = as_operand(by_warp(load_inputs(x, column, m, K, BM, WARPS), WARPS), RUN)
        sums = tl.dot(tile, tl.permute(inputs, (0, 2, 1)), sums)
    total = tl.sum(sums, 0)
    wanted, tokens = first + tl.arange(0, BN)[:, None], tl.arange(0, BM)[None, :]
    if bias is not None:
        total += tl.load(bias + wanted).to(tl.float32)
    tl.store(out + tokens * n + wanted, total.to(out.dtype.element_ty), mask=tokens < m)
