"""Attention for one new token. It finds the cache and its length on the device, so one CUDA graph serves every text.

`state` is int64. It starts with the number of tokens before the new one, and the address of the padding mask
[batch, that number + 1], or 0. Each layer then has a `Slots` of attention.py.
"""

import triton
import triton.language as tl

from .eight_bit import nearest
from .outputs import is_last_to_arrive


@triton.jit
def capped(scores, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        scores = SOFTCAP - 2.0 * SOFTCAP / (1.0 + tl.exp(scores * (2.0 / SOFTCAP)))  # SOFTCAP * tanh(scores / SOFTCAP)
    return scores


@triton.jit
def head_in_cache(address, head, capacity, SIZE: tl.constexpr, DTYPE: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16) + head * capacity * SIZE


@triton.jit
def to_fp8(values, scale):
    """Moved into a half's places, an e4m3 code is its value over 256. So neither direction needs an FP8 unit."""
    half = (nearest(tl.div_rn(values.to(tl.float32), scale), True) / 256.0).to(tl.float16)
    bits = half.to(tl.uint16, bitcast=True).to(tl.int32)
    return (((bits >> 8) & 0x80) | ((bits >> 7) & 0x7F)).to(tl.uint8)


@triton.jit
def from_fp8(codes, scale, DTYPE: tl.constexpr):
    bits = codes.to(tl.int32)
    half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
    return (half.to(tl.float32) * (scale * 256.0)).to(DTYPE)


@triton.jit
def store_attended(out, sums, top, total, sinks, queries, live, SIZE: tl.constexpr):
    """`sums` [queries, columns] and `total` are weighted by exp(score - top). A sink only takes a share."""
    if sinks is not None:
        total += tl.exp(tl.load(sinks + queries, mask=live, other=0.0).to(tl.float32) - top)
    columns = tl.arange(0, sums.shape[1])[None, :]
    attended = sums / tl.maximum(total, 1e-30)[:, None]
    tl.store(out + queries[:, None] * SIZE + columns, attended, mask=live[:, None] & (columns < SIZE))


@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["q", "k", "v", "sinks"])
def flash_decoding(
    q, k, v, sinks, out, scratch, state, layer,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, STRIDES: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, PADDED: tl.constexpr, FP8: tl.constexpr, BQ: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, BN: tl.constexpr, SHORTEST_PART: tl.constexpr,
):  # fmt: skip
    """The GROUP queries of one key-value head of one sequence, over one part of the past.

    The first part also takes the new token, and appends it. The last to finish combines them all in a fixed order.
    STRIDES has those of q, k and v, each by sequence and by head. `layer` is where its slots are in `state`.
    """
    pair, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, head = pair // HEADS, pair % HEADS
    length, mask_address = tl.load(state).to(tl.int32), tl.load(state + 1)
    capacity, origin = tl.load(state + layer + 2), tl.load(state + layer + 3).to(tl.int32)
    DTYPE: tl.constexpr = k.dtype.element_ty
    CACHED: tl.constexpr = tl.uint8 if FP8 else DTYPE
    keys = head_in_cache(tl.load(state + layer), pair, capacity, KEY_SIZE, CACHED)
    values = head_in_cache(tl.load(state + layer + 1), pair, capacity, VALUE_SIZE, CACHED)
    first = tl.maximum(length + 1 - tl.load(state + layer + 4), 0).to(tl.int32)
    span = tl.maximum(tl.cdiv(tl.cdiv(length - first, tl.num_programs(1)), BN) * BN, SHORTEST_PART)
    parts = tl.maximum(tl.cdiv(length - first, span), 1)
    if part >= parts:
        return
    seen = tl.load(scratch + pair, volatile=True)
    mask, is_masked = mask_address.to(tl.pointer_type(tl.int64)) + row * (length + 1), (mask_address != 0) & PADDED
    queries, live = head * GROUP + tl.arange(0, BQ), tl.arange(0, BQ) < GROUP
    key_columns, value_columns = tl.arange(0, BK)[None, :], tl.arange(0, BV)[None, :]
    in_key, in_value = key_columns < KEY_SIZE, value_columns < VALUE_SIZE
    query = tl.load(q + row * STRIDES[0] + queries[:, None] * STRIDES[1] + key_columns, live[:, None] & in_key, 0.0)
    new_key = tl.load(k + row * STRIDES[2] + head * STRIDES[3] + key_columns, in_key, 0.0)
    new_value = tl.load(v + row * STRIDES[4] + head * STRIDES[5] + value_columns, in_value, 0.0)
    cached_key, cached_value = new_key, new_value
    if FP8:
        key_scale = tl.load(state + layer + 5).to(tl.int32).to(tl.float32, bitcast=True)
        value_scale = tl.load(state + layer + 6).to(tl.int32).to(tl.float32, bitcast=True)
        cached_key, cached_value = to_fp8(new_key, key_scale), to_fp8(new_value, value_scale)
        new_key, new_value = from_fp8(cached_key, key_scale, DTYPE), from_fp8(cached_value, value_scale, DTYPE)

    counts = (part == 0) & (tl.load(mask + length, mask=is_masked, other=1) != 0)
    top = tl.where(counts, capped(tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1) * SCALE, SOFTCAP), -1e30)
    total = tl.zeros((BQ,), tl.float32) + counts.to(tl.float32)
    sums = total[:, None] * new_value.to(tl.float32)
    end = tl.minimum(first + (part + 1) * span, length)
    for start in range(first + part * span, end, BN):
        at = start + tl.arange(0, BN)
        slots, inside = (at - origin)[:, None], at < end
        key = tl.load(keys + slots * KEY_SIZE + key_columns, inside[:, None] & in_key, 0.0)
        value = tl.load(values + slots * VALUE_SIZE + value_columns, inside[:, None] & in_value, 0.0)
        if FP8:
            key, value = from_fp8(key, key_scale, DTYPE), from_fp8(value, value_scale, DTYPE)
        shown = inside & (tl.load(mask + at, mask=inside & is_masked, other=1) != 0)
        scores = capped(tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE, SOFTCAP)
        scores = tl.where(shown[None, :], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], input_precision="ieee")
        top, total = higher, total * fade + tl.sum(weights, 1)
    if part == 0:
        tl.store(keys + (length - origin) * KEY_SIZE + key_columns, cached_key, in_key)
        tl.store(values + (length - origin) * VALUE_SIZE + value_columns, cached_value, in_value)

    out += row * (HEADS * GROUP * VALUE_SIZE)
    if parts == 1:
        store_attended(out, sums, top, total, sinks, queries, live, VALUE_SIZE)
    else:
        # After the counters, each part of each query has its sums, its top score and its total.
        PITCH: tl.constexpr = BV + 4
        counters = tl.cdiv(tl.num_programs(0), 16) * 16
        records = (scratch + counters).to(tl.pointer_type(tl.float32))
        records += (pair * tl.num_programs(1) * GROUP + tl.arange(0, BQ)) * PITCH
        own = records + part * (GROUP * PITCH)
        tl.store(own[:, None] + value_columns, sums, mask=live[:, None])
        tl.store(own + BV, top, mask=live)
        tl.store(own + BV + 1, total, mask=live)
        if is_last_to_arrive(scratch + pair, seen, parts):
            top, total, sums = tl.full((BQ,), -1e30, tl.float32), tl.zeros_like(total), tl.zeros_like(sums)
            for other in tl.range(parts, loop_unroll_factor=4):
                record = records + other * (GROUP * PITCH)
                other_top = tl.load(record + BV, live, 0.0, cache_modifier=".cg")
                higher = tl.maximum(top, other_top)
                share, fade = tl.exp(other_top - higher), tl.exp(top - higher)
                other_sums = tl.load(record[:, None] + value_columns, live[:, None], 0.0, cache_modifier=".cg")
                sums = sums * fade[:, None] + other_sums * share[:, None]
                top, total = higher, total * fade + tl.load(record + BV + 1, live, 0.0, cache_modifier=".cg") * share
            store_attended(out, sums, top, total, sinks, queries, live, VALUE_SIZE)
