"""Records a block's step on a copy of its modules, and checks the program against the block itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_kernels.faults import NotRecordable
from hf_quant_kernels.replay.recorder import Recorder

from ...utils import compat
from ...utils.messages import warn
from ..guards import Guards, Snapshot
from ..origins import Callees
from ..proxies import RECORDING, TensorProxy
from ..replicas import configs_of, on_its_own_thread, replica_of, use_attention
from . import checking
from .calls import CACHE, MASK, UNREAD, BlockCall, Signature, input_types, names_of, put_together
from .graph_break import GraphBreaker, noting_results
from .proxies import Proxy, place_among
from .recording import Recording

# A router whose best scores tie may rightly pick other experts than torch does.
_TRIES = 3


def _is_eager(block: nn.Module) -> bool:
    kinds = {getattr(config, compat.ATTENTION_IMPLEMENTATION) for config in configs_of(block)}
    if kinds - {"sdpa"} and kinds != {"eager"}:
        raise NotRecordable(f"its attention is {min(map(str, kinds - {'sdpa'}))}, not sdpa or eager")
    return "eager" in kinds


def _follow(replica: nn.Module, call: BlockCall, recorder: Recorder) -> Any:
    before = Snapshot.of_attributes(replica)
    args, kwargs = put_together(call)
    with recorder:
        result = type(replica).forward(replica, *args, **kwargs)
    if not before.holds():
        raise NotRecordable("it changes its own attributes")
    return result


def _trace(replica: nn.Module, call: BlockCall, constants: list[Tensor], results: dict[str, Any] | None) -> Recording:
    """With the `results` of its children, the one that takes the cache is left to run as written."""
    recorder = Recorder(call.inputs, constants)
    proxy = Proxy(recorder, call, _is_eager(replica))
    call = call._replace(cache=proxy.cache)
    breaker = None if results is None else GraphBreaker(replica, recorder, call, results)
    use_attention(replica, RECORDING, proxy)
    result = _follow(replica, call, recorder)
    parts = result if type(result) is tuple else (result,)
    outputs = [part for part in parts if part is not None and place_among(part, call.masks) is None]
    if not outputs or any(type(part) is not Tensor for part in outputs) or parts[0] is not outputs[0]:
        raise NotRecordable("it returns more than hidden states")
    if outputs[0].shape != call.inputs[0].shape:
        raise NotRecordable("it changes the shape of the hidden states")
    graph_break = breaker.graph_break if breaker else None
    if not (proxy.sources or graph_break):
        raise NotRecordable("it does not use transformers' attention interface")
    program = recorder.assembler.finish(outputs)
    if len(proxy.updates) != (0 if graph_break else 1):
        raise NotRecordable("it updates the cache more than once")
    places = tuple(place_among(part, outputs + call.masks) for part in parts) if parts is result else None
    return Recording(program, tuple(proxy.sources), proxy.is_eager, graph_break, places)


def _random_call(signature: Signature, generator: torch.Generator) -> BlockCall:
    types = input_types(signature)
    inputs = [torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape, dtype in types]
    inputs[0] *= 0.1  # so that rounding the sum does not hide what the block adds
    unread, masks = ([TensorProxy.make() for _ in names_of(signature, kind)] for kind in (UNREAD, MASK))
    return BlockCall(signature, inputs, unread, masks, None)


def _traced(replica: Callable[[], Any], call: Callable[[], BlockCall], guards: Guards, callees: Callees) -> Recording:
    first, first_call = replica(), call()
    _is_eager(first)
    results = noting_results(first)
    try:
        with callees.following():
            checking.run_once(first, first_call)
    except (RuntimeError, TypeError):  # it may need a mask or a past, which the trace will name
        _trace(replica(), call(), guards.tensors, None)
        raise
    try:
        return _trace(replica(), call(), guards.tensors, None)
    except NotRecordable as reason:
        try:
            recording = _trace(replica(), call(), guards.tensors, results)
        except NotRecordable:
            raise reason from None
        return recording._replace(
            graph_break=recording.graph_break and recording.graph_break._replace(reason=str(reason))
        )


def _without_a_cache(replica: nn.Module, call: BlockCall, guards: Guards, callees: Callees) -> Recording | None:
    """For a norm or a head."""
    with callees.following():
        expected = type(replica).forward(replica, *call.inputs)
    recorder = Recorder(call.inputs, guards.tensors)
    if type(result := _follow(replica, call, recorder)) is not Tensor:
        raise NotRecordable("it returns more than one tensor")
    program = recorder.assembler.finish([result])
    return Recording(program, (), False, None, None) if checking.gives(program, call.inputs, expected) else None


def _record(block: nn.Module, signature: Signature, guards: Guards) -> Recording | str | None:
    """None if the recording gives other results than the block."""
    generator, callees = torch.Generator().manual_seed(0), Callees()
    replica, call = functools.partial(replica_of, block), functools.partial(_random_call, signature, generator)
    try:
        if not names_of(signature, CACHE):
            return _without_a_cache(replica(), call(), guards, callees)
        recording = _traced(replica, call, guards, callees)
        return (
            recording if any(checking.agrees(replica(), recording, call(), generator) for _ in range(_TRIES)) else None
        )
    except NotRecordable as reason:
        return str(reason)
    except Exception as error:  # if the block itself is at fault, its own forward will say so
        return f"recording it failed ({type(error).__name__}: {error})"
    finally:
        guards.cover(callees.bindings)


def record(block: nn.Module, signature: Signature, guards: Guards) -> Recording | str:
    """A string says why there is no recording."""
    if (found := on_its_own_thread(_record, block, signature, guards)) is None:
        name = type(block).__name__
        warn(f"A recording of {name} differs from the block itself, which will run instead, more slowly.")
    return found or "its recording gave other results"
