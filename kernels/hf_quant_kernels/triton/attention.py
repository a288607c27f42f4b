"""Launches the attention of a decoding step, and checks each binary against plain torch."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..faults import mismatch
from ..kv_buffer import Heads, KVBuffer, from_fp8, to_fp8
from .first_launch import FirstLaunch
from .flash_decoding import flash_decoding
from .gpus import gpu_of
from .launcher import ANY_SIZE, Launcher

_NO_WINDOW = 1 << 30
# Splitting a shorter past costs more in combining the parts than it saves.
_SHORTEST_PART = 128
_MOST_PARTS = 32
_HEADER = 2  # the length and the mask's address
_TRIAL_SCALES = (0.03, 0.011)


class Slots(NamedTuple):
    """Where one layer's keys and values are. It changes only when they move."""

    keys: int
    values: int
    capacity: int
    origin: int  # the position in the text of the first slot
    window: int  # how many positions a query sees, with its own
    key_scale: int  # a float's bits, in a cache of float8
    value_scale: int


class AttentionState:
    """All that changes between steps, on the device."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.words = torch.zeros(_HEADER + layers * len(Slots._fields), dtype=torch.int64, device=device)
        self.length, self._mask = self.words[0], self.words[1]
        self._slots: Sequence[Slots] = ()
        self._mask_address = 0

    def set(self, length: int, mask: Tensor | None, pasts: Sequence[KVBuffer], windows: Sequence[int | None]) -> None:
        """`length` includes what a past has dropped. `mask` is contiguous int64 [batch, length + 1].

        The host waits for the device only if a past has moved.
        """
        slots = [
            Slots(
                *past.addresses,
                past.capacity,
                length - past.length - past.start,
                window or _NO_WINDOW,
                *past.scale_bits,
            )
            for past, window in zip(pasts, windows, strict=True)
        ]
        if slots != self._slots:
            words = torch.tensor([*itertools.chain(*slots)], dtype=torch.int64, device="cpu")
            self.words[_HEADER : _HEADER + len(words)].copy_(words)
            self._slots = slots
        if (address := 0 if mask is None else mask.data_ptr()) != self._mask_address:
            self._mask.fill_(address)
            self._mask_address = address
        self.length.fill_(length)


class AttentionCase(NamedTuple):
    """All that decides which binary runs."""

    heads: int  # of keys and values
    group: int  # queries for each
    key_size: int
    value_size: int
    dtype: torch.dtype
    strides: tuple[int, ...]  # of the new queries, keys and values, each by sequence and by head
    scale: float
    softcap: float  # 0 for none
    sink_dtype: torch.dtype | None
    is_padded: bool  # whether the padding mask applies
    is_fp8: bool = False  # the cache


def _tile(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


class Attention:
    def __init__(self, case: AttentionCase, device: torch.device) -> None:
        self._case, self._gpu = case, gpu_of(device)
        widest = max(_tile(case.key_size), _tile(case.value_size))
        is_on_tensor_cores = self._gpu.has_tensor_cores and case.dtype != torch.float32
        self._launch = Launcher(
            flash_decoding,
            device,
            (*[case.dtype] * 3, case.sink_dtype, case.dtype, torch.int64, torch.int64, ANY_SIZE),
            warps=4 if is_on_tensor_cores and widest * _tile(case.group) <= 2048 else 8,
            stages=2 if is_on_tensor_cores else 1,
            registers=None if self._gpu.is_amd else 255,
            HEADS=case.heads,
            GROUP=case.group,
            KEY_SIZE=case.key_size,
            VALUE_SIZE=case.value_size,
            STRIDES=case.strides,
            SCALE=case.scale,
            SOFTCAP=case.softcap,
            PADDED=case.is_padded,
            FP8=case.is_fp8,
            BQ=_tile(case.group),
            BK=_tile(case.key_size),
            BV=_tile(case.value_size),
            BN=max(16, min(64, 8192 // widest)) if is_on_tensor_cores else 16,
            SHORTEST_PART=_SHORTEST_PART,
        ).bind()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, state: Tensor, layer: int) -> Tensor:
        """q, k and v are [batch, heads, 1, size], and the result is [batch, 1, heads, size]."""
        case, pairs = self._case, len(q) * self._case.heads
        parts = max(1, min(_MOST_PARTS, 2 * self._gpu.multiprocessors // pairs))
        records = pairs * parts * case.group * (_tile(case.value_size) + 4)
        scratch = state.new_empty(-(-pairs // 16) * 16 + records // 2)
        out = q.new_empty(len(q), 1, q.shape[1], case.value_size)
        self._launch((pairs, parts, 1), q, k, v, sinks, out, scratch, state, _HEADER + layer * len(Slots._fields))
        return out


def in_plain_torch(
    case: AttentionCase, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, shown: Tensor
) -> Tensor:
    """`keys` and `values` include the new token's. `shown` is boolean [batch, positions]."""
    keys, values = (tensor.float().repeat_interleave(case.group, 1) for tensor in (keys, values))
    scores = (q.float() * keys).sum(-1) * case.scale
    if case.softcap:
        scores = case.softcap * (scores / case.softcap).tanh()
    scores = scores.masked_fill(~shown[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1).expand(len(q), -1, -1)], -1)
    return (scores.softmax(-1)[..., : keys.shape[2], None] * values).sum(2)[:, None]


def fault_of(attention: Attention, case: AttentionCase, device: torch.device) -> str | None:
    """On a past of one part and one of two, through a window, and with scores far enough apart to show a fault."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, case.dtype)

    def laid_out(tensor: Tensor, stride: int) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, (0, stride, 0, 1)).copy_(tensor)

    sinks = noise(case.heads * case.group).to(case.sink_dtype) + 3 if case.sink_dtype else None
    state = AttentionState(1, device)
    for length in (6, _SHORTEST_PART + 9):
        q = noise(1, case.heads * case.group, 1, case.key_size) * (2 / case.scale / case.key_size**0.5)
        keys, values = (noise(1, case.heads, length + 1, size) for size in (case.key_size, case.value_size))
        heads = Heads(1, case.heads, case.key_size, case.value_size, case.dtype, device)
        held, scales = [keys, values], _TRIAL_SCALES if case.is_fp8 else None
        if scales:
            held = list(map(to_fp8, held, scales))
            keys, values = map(from_fp8, held, scales, [case.dtype] * 2)
        past = KVBuffer(heads, held[0][:, :, :-1], held[1][:, :, :-1], scales)
        positions = torch.arange(length + 1, device=device)
        mask = ((length - positions) % 4 != 1).long()[None]
        state.set(length, mask, [past], [length - 1])
        new = map(laid_out, (q, keys[:, :, -1:], values[:, :, -1:]), case.strides[1::2])
        found = attention(*new, sinks, state.words, 0)  # type: ignore[call-arg, arg-type]
        shown = (positions >= 2) & (mask.bool() | (not case.is_padded))
        pairs = [(found, in_plain_torch(case, q, keys, values, sinks, shown))]
        pairs += zip(past.next_slot(), (keys[:, :, -1:], values[:, :, -1:]), strict=True)
        if problem := next(filter(None, itertools.starmap(mismatch, pairs)), None):
            return problem
    return None


@functools.cache
def attention_for(case: AttentionCase, device: torch.device) -> FirstLaunch[Attention]:
    options = {"its kernel": lambda: Attention(case, device)}
    return FirstLaunch("attention", device, options, lambda attention: fault_of(attention, case, device))


def attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, state: Tensor, layer: int, case: AttentionCase
) -> Tensor:
    """Appends the new keys and values to a `layer` of the `state`'s words, and attends to all that it has."""
    return attention_for(case, q.device).get()(q, k, v, sinks, state, layer)
