"""Keys and values in a paged cache, which C reads and adds to in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import native
from ..kv_buffer import Heads


class Pages(NamedTuple):
    """One layer of a paged cache, for one step. All its sequences lie end to end, as a batch of one."""

    keys: Tensor  # [slots, heads, size]
    values: Tensor
    read: Tensor  # the slot of each position, the new ones too
    write: Tensor  # the slot of each new token

    @property
    def length(self) -> int:
        return self.read.shape[0]

    @property
    def heads(self) -> Heads | None:
        keys, values = self.keys, self.values
        if not (keys.is_cpu and values.is_cpu and keys.dim() == values.dim() == 3):
            return None
        (_, number, key_size), (_, other_number, value_size) = keys.shape, values.shape
        alike = (number, keys.dtype) == (other_number, values.dtype)
        return Heads(1, number, key_size, value_size, keys.dtype) if alike else None

    def views(self) -> tuple[int, ...]:
        return *_slots_as_positions(self.keys), *_slots_as_positions(self.values)

    def slots(self, tokens: int) -> tuple[int, ...]:
        """The last words of a `Past`, as csrc/module.c reads them."""
        read, write = self.read, self.write
        if not (_is_list_of_slots(read) and _is_list_of_slots(write) and write.shape[0] == tokens):
            raise ValueError(f"the paged cache's indices do not fit a step of {tokens} tokens")
        return read.data_ptr(), write.data_ptr(), tokens, min(self.keys.shape[0], self.values.shape[0])


def _slots_as_positions(tensor: Tensor) -> tuple[int, ...]:
    slot, head, element = tensor.stride()
    return tensor.data_ptr(), native.DTYPES[tensor.dtype], 0, head, slot, element


def _is_list_of_slots(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.int64 and tensor.stride() == (1,)
