"""Device code that keeps a dequantized tile in the registers where it was made.

NVIDIA's tensor cores want a row dealt out to four threads in short runs, and 16 rows to a warp. A wide load gives each
thread one long run, and 8 rows to a warp. Triton would sort that out through shared memory. But a matmul does not care
about the order of its rows, nor of its columns if the inputs agree. So the tile is renumbered until each value already
lies where it is wanted. The inputs, which are far fewer, are moved to match, and the sums are put back in order.

These are all pure permutations. If a compiler lays things out otherwise, the kernel is slower and still right.
"""

import triton
import triton.language as tl


@triton.jit
def as_fragments(tile, BITS: tl.constexpr, RUN: tl.constexpr, WARPS: tl.constexpr):
    """Renumbers a tile [BN, BK] that was loaded in chunks. RUN is what Triton calls the operand's kWidth."""
    BN: tl.constexpr = tile.shape[0]
    BK: tl.constexpr = tile.shape[1]
    HELD: tl.constexpr = 128 // BITS  # codes in a thread's 16 bytes
    parts = tl.reshape(tile, (BN // (16 * WARPS), 2, WARPS, 8, BK // (4 * HELD), 4, HELD // RUN, RUN))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 4, 6, 5, 7)), (BN, BK))


@triton.jit
def match_fragments(inputs, BITS: tl.constexpr, RUN: tl.constexpr, PAIRS: tl.constexpr):
    """Puts inputs [BK, BM] in the order of the renumbered tile's columns."""
    BK: tl.constexpr = inputs.shape[0]
    BM: tl.constexpr = inputs.shape[1]
    HELD: tl.constexpr = 128 // BITS
    if PAIRS:
        inputs = tl.permute(tl.reshape(inputs, (BK * BITS // 32, 2, 16 // BITS, BM)), (0, 2, 1, 3))
    parts = tl.reshape(inputs, (BK // (4 * HELD), 4, HELD // RUN, RUN, BM))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 4)), (BK, BM))


@triton.jit
def restore_rows(sums, WARPS: tl.constexpr):
    """Undoes the renumbering of rows in sums [BN, BM]."""
    BN: tl.constexpr = sums.shape[0]
    BM: tl.constexpr = sums.shape[1]
    parts = tl.reshape(sums, (BN // (16 * WARPS), WARPS, 2, 8, BM))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 4)), (BN, BM))
