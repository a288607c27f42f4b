"""The trellis code: how a tile's bits become values, and the search for the bits that come nearest, in plain torch.

A tile is TILE rows by TILE columns. Each of its columns is a ring of `bits` bits a row, held in 16-bit words. A row's
state is the STATE_BITS bits from its own on, so neighbours share most of theirs, and a hash of the state is its value.
This is QTIP's bitshift trellis (Tseng, Sun, Hou and De Sa, 2024), with a hash that 16-bit vector lanes can compute.
"""

import torch
from torch import Tensor

TILE, STATE_BITS, WORD_BITS = 64, 12, 16
# By bits a weight. Of ten thousand that were tried, these leave the least error on Gaussian noise.
MULTIPLIERS = {2: 62663, 3: 59651, 4: 60989}
LARGEST_VALUE = 510
# The search looks this many rows each way from where a ring closes, to choose the bits that it closes on.
CLOSING_ROWS = 32


def codebook(bits: int, device: torch.device | str = "cpu") -> Tensor:
    """Each state's value. Four bytes of a product, added and subtracted, are nearly Gaussian."""
    product = torch.arange(1 << STATE_BITS, device=device) * (MULTIPLIERS[bits] << WORD_BITS - STATE_BITS)
    first, second, third, fourth = (product >> shift & 255 for shift in (0, 8, 16, 24))
    return (first + second - third - fourth).float()


def tiles_of(codes: Tensor, bits: int) -> Tensor:
    """A view of a matrix's codes [..., N, words] as int16 [..., N / TILE, K / TILE, a ring's words, TILE]."""
    across = codes.shape[-1] * 32 // (TILE * bits)
    return codes.view(torch.int16).view(
        *codes.shape[:-2], codes.shape[-2] // TILE, across, TILE * bits // WORD_BITS, TILE
    )


def codes_of(tiles: Tensor) -> Tensor:
    """The reverse of `tiles_of`."""
    return tiles.reshape(*tiles.shape[:-4], tiles.shape[-4] * TILE, -1).view(torch.int32)


def decode(tiles: Tensor, bits: int) -> Tensor:
    """From words [..., a ring's words, columns] to values [..., TILE, columns]."""
    words = tiles.int() & 0xFFFF
    windows = words | words.roll(-1, -2) << WORD_BITS
    starts = torch.arange(TILE, dtype=torch.int32, device=tiles.device) * bits
    states = windows.index_select(-2, starts // WORD_BITS)
    states.bitwise_right_shift_((starts % WORD_BITS)[:, None]).bitwise_and_((1 << STATE_BITS) - 1)
    return codebook(bits, tiles.device).index_select(0, states.flatten()).view(states.shape)


def _costs_to_go(targets: Tensor, last: Tensor, book: Tensor) -> list[Tensor]:
    """Viterbi's pass, from the last row up. A row's costs [rings, edges] are by the bits that it shares with the row
    before, which are its state's lowest."""
    costs, edges = [last], last.shape[1]
    for target in targets.T.flip(0):
        by_state = (target[:, None] - book).square_().view(len(last), edges, -1).add_(costs[-1][..., None])
        costs.append(by_state.view(len(last), -1, edges).amin(1))
    return costs[::-1]


def _follow(targets: Tensor, costs: list[Tensor], edge: Tensor, book: Tensor, bits: int) -> Tensor:
    """The states [rings, rows] of the cheapest way on from each ring's `edge` [rings, 1]."""
    branches, states = torch.arange(0, len(book), costs[0].shape[1], device=book.device), []
    for target, after in zip(targets.T, costs[1:], strict=False):
        options = edge + branches
        best = ((target[:, None] - book[options]).square_() + after.gather(1, options >> bits)).argmin(1, keepdim=True)
        states.append(options.gather(1, best))
        edge = states[-1] >> bits
    return torch.cat(states, 1)


def search(targets: Tensor, bits: int) -> Tensor:
    """The states [rings, TILE] whose values are nearest to `targets`, among those that close on the same bits.

    Trying each way to close a ring would take hundreds of passes, so a first pass across the join chooses one.
    """
    book, free = codebook(bits, targets.device), targets.new_zeros(len(targets), 1 << STATE_BITS - bits)
    across = torch.cat([targets[:, -CLOSING_ROWS:], targets[:, :CLOSING_ROWS]], 1)
    costs = _costs_to_go(across, free, book)
    closing = _follow(across[:, :CLOSING_ROWS], costs, costs[0].argmin(1, keepdim=True), book, bits)[:, -1:] >> bits
    return _follow(
        targets, _costs_to_go(targets, (free + torch.inf).scatter_(1, closing, 0), book), closing, book, bits
    )
