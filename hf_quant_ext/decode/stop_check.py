"""Lets `generate` queue the next token while the GPU still works on this one.

transformers can read its stop flag a step late, and then undoes the one step too many. It does so only for models that
it has compiled, and has no switch for others.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from transformers.generation.utils import DeferredStopCheck

from .arguments import global_unsupported_reason
from .origins import is_known

_is_wanted = ContextVar("defers_the_stop_check", default=False)
_is_supported = DeferredStopCheck.is_supported


@functools.wraps(_is_supported)
def _is_supported_or_wanted(device: Any, cache: Any, cache_is_returned: bool, is_assistant: bool, **rest: Any) -> bool:
    if _is_wanted.get() and cache is not None and not is_assistant:
        # To undo a step, a sliding layer would be cut down after each one, which copies it.
        return not cache_is_returned or (cache.is_croppable and not any(cache.is_sliding))
    return _is_supported(device, cache, cache_is_returned, is_assistant, **rest)


DeferredStopCheck.is_supported = staticmethod(_is_supported_or_wanted)


@contextlib.contextmanager
def deferred_where_unseen(model: Any, options: dict[str, Any]) -> Iterator[None]:
    """Around the sampling loop, whose `options` these are."""
    step = model._replayer
    token = _is_wanted.set(step is not None and _is_unseen(model, options) and step.has_a_graph())
    try:
        yield
    finally:
        _is_wanted.reset(token)


def _is_unseen(model: Any, options: dict[str, Any]) -> bool:
    """Whether no code of the caller's would run for the extra step."""
    is_wrapped = model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model)
    if (
        is_wrapped
        or global_unsupported_reason("cuda")
        or options.get("streamer") is not None
        or options.get("synced_gpus")
    ):
        return False
    return all(map(_is_stock, (*options.get("logits_processor", ()), *options.get("stopping_criteria", ()))))


def _is_stock(callback: Any) -> bool:
    """transformers' own may hold a function or a model of the caller's."""
    return is_known(callback) and not any(map(callable, vars(callback).values()))
