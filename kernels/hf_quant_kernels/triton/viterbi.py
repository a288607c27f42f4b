"""`trellis.search` in one launch. A program takes one ring, and holds all its states' costs in registers."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import trellis
from ..faults import WRONG_NUMBERS
from .first_launch import FirstLaunch
from .launcher import Launcher

TILE, STATES = tl.constexpr(trellis.TILE), tl.constexpr(1 << trellis.STATE_BITS)
_CLOSING_ROWS = tl.constexpr(trellis.CLOSING_ROWS)
_MOST_RINGS = 2048  # in a launch. Each notes up to 64 kB of choices.

Search = Callable[[Tensor], Tensor]


@triton.jit
def pass_up(targets, book, costs, choices, FIRST: tl.constexpr):
    """From row FIRST around the ring, last row first. Notes each edge's best branch, and returns the costs."""
    BRANCHES: tl.constexpr = book.shape[0]
    EDGES: tl.constexpr = book.shape[1]
    for done in range(TILE):
        row = TILE - 1 - done
        error = tl.load(targets + (FIRST + row) % TILE) - book
        after = tl.reshape(tl.broadcast_to(costs[:, None], (EDGES, BRANCHES)), (BRANCHES, EDGES))
        costs, branches = tl.min(error * error + after, 0, return_indices=True)
        tl.store(choices + row * EDGES + tl.arange(0, EDGES), branches.to(tl.int8))
    tl.debug_barrier()  # every thread goes on to read what the others have noted
    return costs


@triton.jit
def search(targets, states, choices, codebook, BITS: tl.constexpr):
    EDGES: tl.constexpr = STATES >> BITS
    ring, edges = tl.program_id(0).to(tl.int64), tl.arange(0, EDGES)
    targets, states, choices = targets + ring * TILE, states + ring * TILE, choices + ring * TILE * EDGES
    book = tl.load(codebook + tl.arange(0, 1 << BITS)[:, None] * EDGES + edges[None, :])
    edge = tl.argmin(pass_up(targets, book, tl.zeros((EDGES,), tl.float32), choices, TILE - _CLOSING_ROWS), 0)
    for row in range(_CLOSING_ROWS):
        edge = (tl.load(choices + row * EDGES + edge).to(tl.int32) * EDGES + edge) >> BITS
    tl.debug_barrier()  # before the notes are overwritten
    pass_up(targets, book, tl.where(edges == edge, 0.0, float("inf")), choices, 0)
    for row in range(TILE):
        state = tl.load(choices + row * EDGES + edge).to(tl.int32) * EDGES + edge
        tl.store(states + row, state)
        edge = state >> BITS


def build(device: torch.device, bits: int) -> Search:
    types = torch.float32, torch.int32, torch.int8, torch.float32
    book, launch = trellis.codebook(bits, device), Launcher(search, device, types, BITS=bits).bind()

    def run(targets: Tensor) -> Tensor:
        states = torch.empty_like(targets, dtype=torch.int32)
        choices = targets.new_empty(min(len(targets), _MOST_RINGS), trellis.TILE, len(book) >> bits, dtype=torch.int8)
        for some, found in zip(targets.split(_MOST_RINGS), states.split(_MOST_RINGS), strict=True):
            launch((len(some), 1, 1), some, found, choices, book)
        return states

    return run


def fault_of(run: Search, device: torch.device, bits: int) -> str | None:
    book = trellis.codebook(bits, device)
    noise = torch.randn(4, trellis.TILE, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    targets = noise.to(device) * book.std()
    states, shared = run(targets), (len(book) >> bits) - 1
    is_ring = torch.equal(states >> bits, states.roll(-1, 1) & shared)
    # A near tie may go the other way, so it is the errors that must agree.
    found, expected = ((book[each] - targets).square().sum() for each in (states, trellis.search(targets, bits)))
    return None if is_ring and found < 1.05 * expected else WRONG_NUMBERS


@functools.cache
def searcher(device: torch.device, bits: int) -> FirstLaunch[Search]:
    options: dict[str, Callable[[], Search]] = {
        "the Triton kernel": lambda: build(device, bits),
        "plain torch": lambda: functools.partial(trellis.search, bits=bits),
    }
    return FirstLaunch("the trellis search", device, options, lambda run: fault_of(run, device, bits))
