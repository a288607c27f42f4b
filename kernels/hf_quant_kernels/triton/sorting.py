"""`routing.sort_pairs` in one launch."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import routing
from ..faults import WRONG_NUMBERS
from .first_launch import FirstLaunch
from .launcher import Launcher

_BLOCK = 1024


@triton.jit
def load_ids(ids, places, pairs, experts):
    """Those outside the stack count as one more expert, and places past the end as yet another."""
    named = tl.load(ids + places, mask=places < pairs, other=0)
    return tl.where(places < pairs, tl.where((named < 0) | (named >= experts), experts, named), experts + 1)


@triton.jit(do_not_specialize=["ids", "pairs", "experts", "tile"])
def sort_pairs(ids, order, pairs, experts, tile, BLOCK: tl.constexpr):
    """Each program reads all the ids, and lists one expert's pairs."""
    expert, before, own = tl.program_id(0), 0, 0
    for start in range(0, pairs, BLOCK):
        named = load_ids(ids, start + tl.arange(0, BLOCK), pairs, experts)
        before += tl.sum((named < expert).to(tl.int32), 0)
        own += tl.sum((named == expert).to(tl.int32), 0)
    filled = (before // tile + expert) * tile
    # A gap is under two tiles long.
    gap = filled + own + tl.arange(0, BLOCK)
    tl.store(order + gap, -1, mask=gap < ((before + own) // tile + expert + 1) * tile)
    for start in range(0, pairs, BLOCK):
        places = start + tl.arange(0, BLOCK)
        chosen = (load_ids(ids, places, pairs, experts) == expert).to(tl.int32)
        tl.store(order + filled + tl.cumsum(chosen, 0) - 1, places, mask=chosen > 0)
        filled += tl.sum(chosen, 0)


Sorter = Callable[[Tensor, int], Tensor]


def build(device: torch.device) -> Sorter:
    launch = Launcher(sort_pairs, device, (torch.int64, torch.int32, 2, 2, 2), BLOCK=_BLOCK).bind()

    def sort(ids: Tensor, experts: int) -> Tensor:
        pairs = ids.numel()
        order = ids.new_empty(routing.order_length(pairs, experts), dtype=torch.int32)
        launch((experts + 1, 1, 1), ids, order, pairs, experts, routing.tile_for(pairs, experts))
        return order

    return sort


def fault_of(sort: Sorter, device: torch.device) -> str | None:
    ids = torch.randint(-1, 8, (700, 2), generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    return None if torch.equal(sort(ids, 7), routing.sort_pairs(ids, 7)) else WRONG_NUMBERS


@functools.cache
def sorter(device: torch.device) -> FirstLaunch[Sorter]:
    """Its result takes contiguous int64 ids, and the number of experts."""
    options = {"the Triton kernel": lambda: build(device), "plain torch": lambda: routing.sort_pairs}
    return FirstLaunch("the routing of experts", device, options, lambda sort: fault_of(sort, device))
