"""Records a block's step on a copy of its modules, and checks the program against the block itself."""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_kernels.replay.assembler import NotRecordable
from hf_quant_kernels.replay.recorder import Recorder

from ..utils import compat
from ..utils.messages import warn
from . import checking
from .calls import CACHE, MASK, UNREAD, BlockCall, Signature, input_types, names_of, put_together
from .delegation import Delegating, noting_results
from .origins import Callees
from .recording import Recording
from .stand_ins import StandIn, place_among, sealed
from .watch import Snapshot, Watch

_ATTENTION = "hf_quant_ext_recording"
# A router whose best scores tie may rightly pick other experts than torch does.
_TRIES = 3
# All that a model's own eager attention may name. Anything else could depend on the length, which no check would show.
_PLAIN_EAGER = {
    *("module", "query", "key", "value", "attention_mask", "scaling", "dropout", "position_bias", "softcap", "sinks"),
    *("torch", "nn", "functional", "F", "matmul", "softmax", "tanh", "cat", "max", "values", "repeat_kv", "training"),
    *("transpose", "contiguous", "reshape", "expand", "to", "type", "dtype", "float32", "size", "shape", "head_dim"),
    "num_key_value_groups",
}


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    if module._stand_in.is_eager:
        code = inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"].__code__
        if other := {*code.co_names, *code.co_varnames[: code.co_argcount]} - _PLAIN_EAGER:
            raise NotRecordable(f"its eager attention uses {min(other)}")
    return module._stand_in.attend(*args, **kwargs)


ALL_ATTENTION_FUNCTIONS.register(_ATTENTION, _attend)


def _twin(module: nn.Module, kind: type[nn.Module]) -> Any:
    """The same tensors in new modules, without hooks. Other threads may be running the block meanwhile."""
    twin: Any = object.__new__(kind)
    children = {name: None if child is None else _twin(child, type(child)) for name, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children, _forward_hooks=OrderedDict(), _forward_pre_hooks={})
    vars(twin).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    return twin


def _is_eager(block: nn.Module) -> bool:
    configs = [vars(module).get("config") for module in block.modules()]
    kinds = {getattr(c, compat.ATTENTION_IMPLEMENTATION) for c in configs if isinstance(c, PreTrainedConfig)}
    if kinds - {"sdpa"} and kinds != {"eager"}:
        raise NotRecordable(f"its attention is {min(map(str, kinds - {'sdpa'}))}, not sdpa or eager")
    return "eager" in kinds


def _follow(twin: nn.Module, call: BlockCall, recorder: Recorder) -> Any:
    before = Snapshot([part for m in twin.modules() for part in (vars(m), m._parameters, m._buffers)])
    args, kwargs = put_together(call)
    with recorder:
        result = type(twin).forward(twin, *args, **kwargs)
    if not before.holds():
        raise NotRecordable("it changes its own attributes")
    return result


def _trace(twin: nn.Module, call: BlockCall, constants: list[Tensor], results: dict[str, Any] | None) -> Recording:
    """With the `results` of its children, the one that takes the cache is left to run as written."""
    recorder = Recorder(call.inputs, constants)
    stand_in = StandIn(recorder, call, _is_eager(twin))
    call = call._replace(cache=stand_in.cache)
    delegating = None if results is None else Delegating(twin, recorder, call, results)
    for state in (module.__dict__ for module in twin.modules()):
        if "config" in state:
            state.update(config=copy.copy(state["config"]), _stand_in=stand_in)
            setattr(state["config"], compat.ATTENTION_IMPLEMENTATION, _ATTENTION)
    result = _follow(twin, call, recorder)
    parts = result if type(result) is tuple else (result,)
    outputs = [part for part in parts if part is not None and place_among(part, call.masks) is None]
    if not outputs or any(type(part) is not Tensor for part in outputs) or parts[0] is not outputs[0]:
        raise NotRecordable("it returns more than hidden states")
    if outputs[0].shape != call.inputs[0].shape:
        raise NotRecordable("it changes the shape of the hidden states")
    delegate = delegating.delegate if delegating else None
    if not (stand_in.sources or delegate):
        raise NotRecordable("it does not use transformers' attention interface")
    program = recorder.assembler.finish(outputs)
    if len(stand_in.updates) != (0 if delegate else 1):
        raise NotRecordable("it updates the cache more than once")
    places = tuple(place_among(part, outputs + call.masks) for part in parts) if parts is result else None
    return Recording(program, tuple(stand_in.sources), stand_in.is_eager, delegate, places)


def _random_call(signature: Signature, generator: torch.Generator) -> BlockCall:
    types = input_types(signature)
    inputs = [torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape, dtype in types]
    inputs[0] *= 0.1  # so that rounding the sum does not hide what the block adds
    unread, masks = ([sealed() for _ in names_of(signature, kind)] for kind in (UNREAD, MASK))
    return BlockCall(signature, inputs, unread, masks, None)


def _traced(twin: Callable[[], Any], call: Callable[[], BlockCall], watch: Watch, callees: Callees) -> Recording:
    first, first_call = twin(), call()
    _is_eager(first)
    results = noting_results(first)
    try:
        with callees.following():
            checking.run_once(first, first_call)
    except (RuntimeError, TypeError):  # it may need a mask or a past, which the trace will name
        _trace(twin(), call(), watch.tensors, None)
        raise
    try:
        return _trace(twin(), call(), watch.tensors, None)
    except NotRecordable as reason:
        try:
            recording = _trace(twin(), call(), watch.tensors, results)
        except NotRecordable:
            raise reason from None
        return recording._replace(delegate=recording.delegate and recording.delegate._replace(reason=str(reason)))


def _without_a_cache(twin: nn.Module, call: BlockCall, watch: Watch, callees: Callees) -> Recording | None:
    """For a norm or a head."""
    with callees.following():
        expected = type(twin).forward(twin, *call.inputs)
    recorder = Recorder(call.inputs, watch.tensors)
    if type(result := _follow(twin, call, recorder)) is not Tensor:
        raise NotRecordable("it returns more than one tensor")
    program = recorder.assembler.finish([result])
    return Recording(program, (), False, None, None) if checking.gives(program, call.inputs, expected) else None


def _record(block: nn.Module, kind: type[nn.Module], signature: Signature, watch: Watch) -> Recording | str | None:
    """None if the recording gives other results than the block."""
    generator, callees = torch.Generator().manual_seed(0), Callees()
    twin, call = functools.partial(_twin, block, kind), functools.partial(_random_call, signature, generator)
    try:
        if not names_of(signature, CACHE):
            return _without_a_cache(twin(), call(), watch, callees)
        recording = _traced(twin, call, watch, callees)
        return recording if any(checking.agrees(twin(), recording, call(), generator) for _ in range(_TRIES)) else None
    except NotRecordable as reason:
        return str(reason)
    except Exception as error:  # if the block itself is at fault, its own forward will say so
        return f"recording it failed ({type(error).__name__}: {error})"
    finally:
        watch.cover(callees.bindings)


def record(block: nn.Module, kind: type[nn.Module], signature: Signature, watch: Watch) -> Recording | str:
    """`kind` is the block's own class. A string says why there is no recording.

    It works on a thread of its own. torch's modes and Python's profiler belong to a thread, so the caller's stay as
    they are, wherever an interrupt falls.
    """
    work = torch.inference_mode() if torch.is_inference_mode_enabled() else torch.no_grad()
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(work(_record), block, kind, signature, watch).result()
    if found is None:
        warn(f"A recording of {kind.__name__} differs from the block itself, which will run instead, more slowly.")
    return found or "its recording gave other results"
