"""Device code that finds which outputs a GEMM's program owns, and writes them.

The grid is (tiles of output rows, tiles of weight rows, parts of K). An output row is a token, or for experts a pair of
a token and one of its slots.
"""

import triton
import triton.language as tl

# A counter is this plus the number of parts that have arrived. Memory that holds anything else counts as none.
_COUNTING = tl.constexpr(0x5A3C96E1D2B47800)


@triton.jit
def is_spare(order, BM: tl.constexpr):
    return tl.load(order + tl.program_id(0).to(tl.int64) * BM) < 0


@triton.jit
def own_rows(ids, order, m, experts, BM: tl.constexpr):
    """This program's expert, whether that exists, BM output rows, and which are real. The rest repeat a real one."""
    tile = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, BM)
    if ids is None:
        named = tl.zeros((), tl.int64)
        live = tile * BM + places < m
        pairs = tl.minimum(tile * BM + places, m - 1)
    elif order is None:  # each pair has a tile to itself
        named = tl.load(ids + tile)
        live = places == 0
        pairs = tile + tl.zeros((BM,), tl.int64)
    else:
        head = tl.load(order + tile * BM)
        listed = tl.load(order + tile * BM + places)
        named = tl.load(ids + head)
        live = listed >= 0
        pairs = tl.where(live, listed, head).to(tl.int64)
    expert = tl.minimum(tl.maximum(named, 0), experts - 1)
    return expert, named == expert, pairs, live


@triton.jit
def own_steps(K: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr):
    """The first step along K of this program's part, and the one after its last."""
    STEPS: tl.constexpr = (K + BK - 1) // BK
    if SPLIT == 1:
        return 0, STEPS
    else:
        return tl.program_id(2) * STEPS // SPLIT, (tl.program_id(2) + 1) * STEPS // SPLIT


@triton.jit
def own_tile():
    return tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def peek_counter(scratch, SPLIT: tl.constexpr):
    """For `is_last_to_arrive`. Read before the loop, the wait for it is hidden."""
    if SPLIT == 1:
        return 0
    else:
        return tl.load(scratch + own_tile(), volatile=True)


@triton.jit
def is_last_to_arrive(counter, seen, parts):
    """Counts this program in, once all its threads have stored their sums.

    The counter is fresh, uninitialized memory of this launch alone. Zeroing it would take a second launch, and one that
    lived longer would be shared by streams and graphs. So whoever finds no count starts one, and the last wipes it.
    If another program has started it since `seen` was read, the swap finds another value and does nothing.
    """
    counting = tl.full((), _COUNTING, tl.int64)
    tl.atomic_cas(counter, tl.where(seen >> 8 == counting >> 8, counting - 1, seen), counting, sem="relaxed")
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == counting + (parts - 1)
    if last:
        tl.store(counter, 0)
    return last


@triton.jit
def store_total(total, bias, out, exists, pairs, live, first, n):
    wanted = first + tl.arange(0, total.shape[0])
    if bias is not None:
        total += tl.load(bias + wanted, mask=wanted < n, other=0.0).to(tl.float32)[:, None]
    total = tl.where(exists, total, 0.0).to(out.dtype.element_ty)
    tl.store(out + pairs[None, :] * n + wanted[:, None], total, mask=live[None, :] & (wanted < n)[:, None])


@triton.jit
def store_sums(sums, bias, out, scratch, seen, exists, pairs, live, first, n, SPLIT: tl.constexpr):
    """Writes sums [BN, BM]. Of a split K, the last part to finish adds them all in a fixed order, so results repeat.

    `scratch` holds an int64 counter for each tile, padded to a multiple of 16, and then float32 [tiles, SPLIT, BM, BN].
    """
    if SPLIT == 1:
        store_total(sums, bias, out, exists, pairs, live, first, n)
    else:
        BN: tl.constexpr = sums.shape[0]
        BM: tl.constexpr = sums.shape[1]
        counters = (tl.num_programs(0) * tl.num_programs(1) + 15) // 16 * 16
        parts = (scratch + counters).to(tl.pointer_type(tl.float32)) + own_tile().to(tl.int64) * (SPLIT * BM * BN)
        parts += tl.arange(0, BM)[None, :] * BN + tl.arange(0, BN)[:, None]
        tl.store(parts + tl.program_id(2) * (BM * BN), sums, mask=live[None, :])
        if is_last_to_arrive(scratch + own_tile(), seen, SPLIT):
            total = tl.zeros(sums.shape, tl.float32)
            # All the parts of a tall tile would not fit the registers at once.
            for part in tl.range(SPLIT, loop_unroll_factor=SPLIT if BM <= 16 else 2):
                total += tl.load(parts + part * (BM * BN), mask=live[None, :], other=0.0, cache_modifier=".cg")
            store_total(total, bias, out, exists, pairs, live, first, n)
