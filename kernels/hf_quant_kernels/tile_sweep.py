"""GPTQ's inner loop on a trellis: codes a column of tiles ring by ring, each making up for the errors of those before.

As in gptq.py, everything has a leading dimension of matrices, and holds a column as a row, so [E, TILE, N].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import trellis
from .cpu import native
from .faults import warn_once
from .packing import pack
from .trellis import TILE, WORD_BITS
from .triton import unsupported_reason

# Takes targets [rings, TILE], in the codebook's units, and gives their states.
Search = Callable[[Tensor], Tensor]


def round_tiles(targets: Tensor, weights: Tensor, ldl: Tensor, scales: Tensor, bits: int) -> Tensor:
    """The words [E, N / TILE, a ring's words, TILE] of tiles that have `scales` [E, N / TILE]. All else is float32.

    Column j aims at its target plus ldl[:, j, i] of the error of each column i < j. `weights` become their errors.
    """
    if targets.is_cpu and native.extension is not None:
        return torch.stack([sweep_in_c(*matrix, bits) for matrix in zip(targets, weights, ldl, scales, strict=True)])
    if targets.is_cuda and not unsupported_reason(targets.device):
        from .triton.viterbi import searcher

        return sweep(targets, weights, ldl, scales, bits, searcher(targets.device, bits).get())
    why = native.why_missing if targets.is_cpu else f"there is no kernel for it on {targets.device.type}"
    warn_once(f"The trellis is searched in plain torch, which takes up to 100 times as long: {why}.")
    return sweep(targets, weights, ldl, scales, bits, lambda rings: trellis.search(rings, bits))


def sweep(targets: Tensor, weights: Tensor, ldl: Tensor, scales: Tensor, bits: int, search: Search) -> Tensor:
    book, steps = trellis.codebook(bits, targets.device), scales.repeat_interleave(TILE, 1)[:, None]
    states = []
    for j in range(TILE):
        aims = torch.baddbmm(targets[:, j, None], ldl[:, j, None, :j], weights[:, :j])
        states.append(search(aims.div_(steps).view(-1, TILE)))
        weights[:, j, None].addcmul_(book[states[-1]].view_as(steps), steps, value=-1)
    own_bits = (torch.stack(states, 1) & (1 << bits) - 1).to(torch.uint8)
    return pack(own_bits, bits).view(torch.int16).mT.unflatten(0, scales.shape)


def sweep_in_c(targets: Tensor, weights: Tensor, ldl: Tensor, scales: Tensor, bits: int, isa: int = 0) -> Tensor:
    """For one matrix. `isa` is a place in `instruction_sets`."""
    tiles, given = len(scales), (targets, weights, ldl, scales)
    is_sound = targets.shape == weights.shape == (TILE, tiles * TILE) and ldl.shape == (TILE, TILE)
    is_sound &= all(tensor.is_contiguous() for tensor in (targets, weights, ldl[0], scales))
    if not (is_sound and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in given)):
        raise ValueError("a sweep needs float32 matrices of whole tiles, whose rows are contiguous")
    book = (trellis.codebook(bits) * native.extension.SEARCH_UNIT).short()
    words = targets.new_empty(tiles, TILE * bits // WORD_BITS, TILE, dtype=torch.int16)
    addresses = [tensor.data_ptr() for tensor in (*given, book, words)]
    native.extension.sweep_tiles((*addresses, tiles * TILE, ldl.stride(0), bits, isa, torch.get_num_threads()))
    return words
