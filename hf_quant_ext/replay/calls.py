"""Takes a block's arguments apart: the tensors that a program reads, and the rest, which must match its recording."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import Cache, EncoderDecoderCache

# What an argument is. A program reads FLOATS, alone or in a TUPLE, and no other tensor but the MASK.
PLAIN, FLOATS, TUPLE, MASK, CACHE, UNREAD = range(6)
_PLAIN_TYPES = frozenset((type(None), bool, int, float, str))

# The number of positional arguments, and each argument's name, kind and value or (shape, dtype).
Signature = tuple[int, tuple[tuple[str, int, Any], ...]]


class BlockCall(NamedTuple):
    signature: Signature
    inputs: list[Tensor]
    unread: list[Any]
    mask: Any
    cache: Any


def _is_floats(value: Any) -> bool:
    return type(value) is Tensor and value.is_floating_point() and value.is_cpu


def take_apart(names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> BlockCall | str:
    """`names` are those of the positional arguments. A string says why no program can take this call."""
    described: list[tuple[str, int, Any]] = []
    inputs: list[Tensor] = []
    unread: list[Any] = []
    mask = cache = None
    for name, value in chain(zip(names, args, strict=False), kwargs.items()):
        kind = type(value)
        if kind in _PLAIN_TYPES:
            described.append((name, PLAIN, value))
        elif name == "attention_mask":
            mask = value
            described.append((name, MASK, None))
        elif _is_floats(value):
            inputs.append(value.contiguous())
            described.append((name, FLOATS, (value.shape, value.dtype)))
        elif kind is Tensor or name == "tokenizer":  # `generate` hands its tokenizer on to every block
            unread.append(value)
            described.append((name, UNREAD, None))
        elif kind is tuple and all(map(_is_floats, value)):
            inputs.extend(map(Tensor.contiguous, value))
            described.append((name, TUPLE, tuple([(part.shape, part.dtype) for part in value])))
        elif (
            cache is None and getattr(kind, "update", None) is Cache.update and EncoderDecoderCache not in kind.__mro__
        ):
            cache = value
            described.append((name, CACHE, None))
        else:
            return f"it is given a {kind.__name__}"
    if cache is None or len(args) > len(names):
        return "it is not given a cache"
    return BlockCall((len(args), tuple(described)), inputs, unread, mask, cache)


def input_types(signature: Signature) -> list[Any]:
    """The shape and dtype of each input."""
    parts = ([value] if kind == FLOATS else value for _, kind, value in signature[1] if kind in (FLOATS, TUPLE))
    return list(chain.from_iterable(parts))


def put_together(call: BlockCall) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that would give this call."""
    (positional, described), named = call.signature, []
    sources = {FLOATS: iter(call.inputs), UNREAD: iter(call.unread), MASK: iter([call.mask]), CACHE: iter([call.cache])}
    for name, kind, value in described:
        if kind != PLAIN:
            value = tuple(next(sources[FLOATS]) for _ in value) if kind == TUPLE else next(sources[kind])
        named.append((name, value))
    return [value for _, value in named[:positional]], dict(named[positional:])
