"""Device code that keeps a dequantized tile in the registers where it was made.

NVIDIA's tensor cores want a row dealt out to four threads in short runs, and 16 rows to a warp. A wide load gives each
thread one long run. Triton would sort that out through shared memory. But a matmul does not care about the order of its
columns if the inputs agree. So the tile is renumbered until each value already lies where it is wanted, and the inputs,
which are far fewer, are read in that order. RUN is what Triton calls the operand's kWidth.

These are all pure permutations. If a compiler lays things out otherwise, the kernel is slower and still right.
"""

import triton
import triton.language as tl

from .pair_assembly import BFLOAT16_SHORTFALL
from .tiles import FLOAT_ZEROS, INT_ZEROS, int_to_float_biased, load_within

_SHORTFALL = tl.constexpr(BFLOAT16_SHORTFALL)


@triton.jit
def fragment_columns(BK: tl.constexpr, HELD: tl.constexpr, RUN: tl.constexpr):
    """The column of the weight that each column of a renumbered tile holds. A thread has HELD neighbours."""
    at = tl.arange(0, BK)
    columns = at // (4 * HELD) * (4 * HELD) + at // RUN % 4 * HELD + at % (4 * HELD) // (4 * RUN) * RUN + at % RUN
    return tl.max_contiguous(tl.multiple_of(columns, RUN), RUN)


@triton.jit
def as_fragments(tile, HELD: tl.constexpr, RUN: tl.constexpr, WARPS: tl.constexpr):
    """Renumbers a tile [BN, BK] that was loaded in chunks. That gave a warp 8 rows, so the rows are renumbered too."""
    BN: tl.constexpr = tile.shape[0]
    BK: tl.constexpr = tile.shape[1]
    parts = tl.reshape(tile, (BN // (16 * WARPS), 2, WARPS, 8, BK // (4 * HELD), 4, HELD // RUN, RUN))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 4, 6, 5, 7)), (BN, BK))


@triton.jit
def restore_rows(sums, WARPS: tl.constexpr):
    """Undoes the renumbering of rows in sums [BN, BM]."""
    BN: tl.constexpr = sums.shape[0]
    BM: tl.constexpr = sums.shape[1]
    parts = tl.reshape(sums, (BN // (16 * WARPS), WARPS, 2, 8, BM))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 4)), (BN, BM))


@triton.jit
def load_run(starts, columns, K: tl.constexpr, EVEN: tl.constexpr, WORDS: tl.constexpr):
    """A tuple of each thread's WORDS words."""
    if WORDS == 4 or WORDS == 2:
        words = load_within(starts[:, None] + tl.arange(0, WORDS)[None, :], columns[:, None], K, EVEN)
        if WORDS == 2:
            run = tl.split(words)
        else:
            even, odd = tl.split(tl.reshape(words, (starts.shape[0], 2, 2)))
            first, third = tl.split(even)
            second, fourth = tl.split(odd)
            run = first, second, third, fourth
    else:
        run = (load_within(starts, columns, K, EVEN),)
        for word in tl.static_range(1, WORDS):
            run = run + (load_within(starts + word, columns, K, EVEN),)  # noqa: RUF005 (Triton has no unpacking)
    return run


@triton.jit
def load_by_words(grid, at, columns, K: tl.constexpr, EVEN: tl.constexpr, GROUPS: tl.constexpr):
    """Scales or float zeros, as float32. Only whole words are fetched ahead of their step, so it reads those."""
    if grid.dtype.element_ty.primitive_bitwidth == 16 and GROUPS % 2 == 0:
        words = load_within(grid.to(tl.pointer_type(tl.uint32)) + (at >> 1), columns, K, EVEN)
        values = (words >> ((at & 1) << 4).to(tl.uint32)).to(tl.uint16).to(grid.dtype.element_ty, bitcast=True)
    else:
        values = load_within(grid + at, columns, K, EVEN)
    return values.to(tl.float32)


@triton.jit
def joined(parts, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr):
    """Every STEP-th of COUNT tensors from FIRST on, side by side in trailing dimensions of 2."""
    if STEP == COUNT:
        return parts[FIRST]
    else:
        return tl.join(joined(parts, FIRST, 2 * STEP, COUNT), joined(parts, FIRST + STEP, 2 * STEP, COUNT))


@triton.jit
def load_integer_fragments(
    codes, scales, zeros, expert, first, step, n,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    DTYPE: tl.constexpr, HELD: tl.constexpr, RUN: tl.constexpr, WARPS: tl.constexpr, ASSEMBLY: tl.constexpr,
    CONSTRAINTS: tl.constexpr,
):  # fmt: skip
    """A dequantized tile [BN, BK] with its rows in order, and its columns in that of `fragment_columns`.

    All is loaded as one line with an element for each run of HELD codes, which so lands in the thread that needs it.
    """
    WORDS: tl.constexpr = K * BITS // 32
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    EVEN: tl.constexpr = K % BK == 0
    CHUNKS: tl.constexpr = BK // (4 * HELD)
    STACKS: tl.constexpr = BN // (16 * WARPS)
    line = tl.arange(0, CHUNKS * BN * 4)
    register = line // (32 * WARPS)
    rows = (register // 2 % STACKS * WARPS + line // 32 % WARPS) * 16 + register % 2 * 8 + line // 4 % 8
    rows = tl.minimum(rows, (n - 1 - first).to(tl.int32))
    runs = register // (2 * STACKS) * 4 + line % 4
    columns = step * BK + runs * HELD
    if GROUPS == 1:
        groups = 0
    elif BK % GROUP == 0:
        groups = step * (BK // GROUP) + runs * HELD // GROUP
    else:
        groups = columns // GROUP
    starts = codes + (expert * n + first) * WORDS + (rows * WORDS + runs * (HELD * BITS // 32))
    words = load_run(starts + step * (BK * BITS // 32), columns, K, EVEN, HELD * BITS // 32)
    top = (expert * n + first) * GROUPS
    scale = load_by_words(scales + top, rows * GROUPS + groups, columns, K, EVEN, GROUPS)
    if ZEROS == FLOAT_ZEROS:
        zero = load_by_words(zeros + top, rows * GROUPS + groups, columns, K, EVEN, GROUPS)
    elif ZEROS == INT_ZEROS:
        zeros += (expert * ((n * BITS + 31) // 32) + first * BITS // 32) * GROUPS  # BN rows fill whole words
        bit = (rows * BITS).to(tl.uint32)
        packed = load_within(zeros + (rows * BITS // 32 * GROUPS + groups), columns, K, EVEN).to(tl.uint32) >> bit % 32
        if 32 % BITS != 0:
            high = load_within(zeros + ((rows * BITS + BITS - 1) // 32 * GROUPS + groups), columns, K, EVEN)
            packed |= (high.to(tl.uint32) << 1) << (31 - bit % 32)  # in two steps: 32 is no valid shift
        zero = int_to_float_biased(packed & ((1 << BITS) - 1)) - 8388608.0
    else:
        zero = tl.full(line.shape, 1 << (BITS - 1), tl.float32)
    if DTYPE == tl.bfloat16:
        zero, scale = zero * (1 / _SHORTFALL), scale * _SHORTFALL
    operands = words + ((zero * -1.0).to(DTYPE), scale.to(DTYPE))  # noqa: RUF005
    pairs = tl.inline_asm_elementwise(ASSEMBLY, CONSTRAINTS, operands, (tl.uint32,) * (HELD // 2), True, 1)
    pairs = joined(pairs, 0, 1, HELD // 2)
    low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.uint16,) * 2, True, 1)
    parts = tl.reshape(tl.join(low, high).to(DTYPE, bitcast=True), (CHUNKS, STACKS, 2, WARPS, 8, 4, HELD // RUN, RUN))
    return tl.reshape(tl.permute(parts, (1, 3, 2, 4, 0, 6, 5, 7)), (BN, BK))


@triton.jit
def waited_for(sums):
    """Makes Triton wait for a step's `wgmma`s at its end.

    Left to itself it overlaps them with the next step's dequantizing. ptxas cannot allow that for an operand in
    registers, and then waits after every single one.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], tl.float32, True, 1)
