"""The order in which a grouped GEMM takes (token, expert) pairs. It depends on the ids alone, so projections share it.

An order lists the pairs of one expert after another, as places in the flattened ids, with ids outside the stack last.
Each expert starts a new tile, and -1 fills the gaps. The length follows from the counts of pairs and experts, so no
size is read back from the device.
"""

import torch
from torch import Tensor

# Up to this many pairs, or half the experts, few share an expert, and sorting them costs more than it saves.
_LONE_PAIRS = 16


def is_sorted(pairs: int, experts: int) -> bool:
    return pairs > max(_LONE_PAIRS, experts // 2)


def tile_for(pairs: int, experts: int) -> int:
    """The rows of a tile: 1 where pairs are not sorted."""
    if not is_sorted(pairs, experts):
        return 1
    return 16 if pairs <= 16 * experts else 32 if pairs <= 32 * experts else 64


def order_length(pairs: int, experts: int) -> int:
    tile = tile_for(pairs, experts)
    return (pairs // tile + experts + 1) * tile


def sort_pairs(ids: Tensor, experts: int) -> Tensor:
    """In plain torch. An expert with `before` pairs ahead of it starts at tile `before // tile + expert`."""
    flat, tile = ids.flatten(), tile_for(ids.numel(), experts)
    ranked, pairs = torch.where((flat < 0) | (flat >= experts), experts, flat).sort(stable=True)
    before = torch.searchsorted(ranked, ranked)
    places = (before // tile + ranked) * tile + torch.arange(len(flat), device=ids.device) - before
    return flat.new_full((order_length(len(flat), experts),), -1).scatter_(0, places, pairs).int()
