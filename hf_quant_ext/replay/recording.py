"""Records a block's step on a copy of its modules, and checks the program against the block itself."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_kernels.replay.assembler import NotRecordable
from hf_quant_kernels.replay.program import Program
from hf_quant_kernels.replay.recorder import Recorder

from ..utils import compat
from ..utils.messages import warn
from . import checking
from .calls import MASK, UNREAD, BlockCall, Signature, input_types, put_together
from .origins import Callees
from .watch import Snapshot, Watch

_ATTENTION = "hf_quant_ext_recording"
# A router whose best scores tie may rightly pick other experts than torch does.
_TRIES = 3
# Options that torch's attention has no use for at one token: the cache and the mask have seen to them.
_IDLE_OPTIONS = {
    *("is_causal", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
    *("output_hidden_states", "output_router_logits", "num_items_in_batch", "token_type_ids", "mm_token_type_ids"),
    "tokenizer",
}

ALL_ATTENTION_FUNCTIONS.register(_ATTENTION, lambda module, *args, **kwargs: module._stand_in.attend(*args, **kwargs))


class Recording(NamedTuple):
    program: Program
    layer: int  # in the cache
    places: tuple[bool, ...] | None  # for a block that returns a tuple, which entries are not None


def as_result(places: tuple[bool, ...] | None, outputs: list[Tensor]) -> Any:
    """A program's outputs in the form that its block returns."""
    if places is None:
        return outputs[0]
    rest = iter(outputs)
    return tuple([next(rest) if present else None for present in places])


class _Sealed(Tensor):
    """Stands for a tensor whose shape or values change between steps. It can only be passed on."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotRecordable("it computes on positions, the mask or the cache")


def _sealed() -> Tensor:
    return torch.empty(0, device="cpu").as_subclass(_Sealed)


class _StandIn:
    """The cache and the attention function, during a recording."""

    def __init__(self, recorder: Recorder, mask: Tensor | None) -> None:
        self._recorder, self._past = recorder, (_sealed(), _sealed(), mask)
        self.updates: list[tuple[Tensor, Tensor, int]] = []

    def __getattr__(self, name: str) -> Any:
        raise NotRecordable(f"it reads the cache's {name}")

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates.append((keys, values, layer_idx))
        return self._past[:2]

    def attend(
        self, query: Tensor, key: Any, value: Any, attention_mask: Any, scaling: float | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        if len(self.updates) != 1 or list(map(id, (key, value, attention_mask))) != list(map(id, self._past)):
            raise NotRecordable("it does not attend to just what the cache holds")
        for name, option in options.items():
            is_off = option is None or (type(option) in (bool, int, float) and not option)
            if not is_off and name not in _IDLE_OPTIONS:
                raise NotRecordable(f"its attention takes {name}")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        return self._recorder.attend(query, *self.updates[0][:2], scale), None


def _twin(module: nn.Module, kind: type[nn.Module]) -> Any:
    """The same tensors in new modules, without hooks. Other threads may be running the block meanwhile."""
    twin: Any = object.__new__(kind)
    children = {name: None if child is None else _twin(child, type(child)) for name, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children, _forward_hooks={}, _forward_pre_hooks={})
    vars(twin).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    return twin


def _check_attention(block: nn.Module) -> None:
    for module in block.modules():
        config = vars(module).get("config")
        if (
            isinstance(config, PreTrainedConfig)
            and (kind := getattr(config, compat.ATTENTION_IMPLEMENTATION)) != "sdpa"
        ):
            raise NotRecordable(f"its attention is {kind}, not sdpa")


def _trace(twin: nn.Module, call: BlockCall, constants: list[Tensor]) -> Recording:
    recorder = Recorder(call.inputs, constants)
    stand_in = _StandIn(recorder, call.mask)
    for state in (module.__dict__ for module in twin.modules()):
        if "config" in state:
            state.update(config=copy.copy(state["config"]), _stand_in=stand_in)
            setattr(state["config"], compat.ATTENTION_IMPLEMENTATION, _ATTENTION)
    before = Snapshot([part for m in twin.modules() for part in (vars(m), m._parameters, m._buffers)])
    args, kwargs = put_together(call._replace(cache=stand_in))
    with recorder:
        result = type(twin).forward(twin, *args, **kwargs)
    if not before.holds():
        raise NotRecordable("it changes its own attributes")
    parts = result if type(result) is tuple else (result,)
    outputs = [part for part in parts if part is not None]
    if not outputs or any(type(part) is not Tensor for part in outputs) or outputs[0].shape != call.inputs[0].shape:
        raise NotRecordable("it returns more than hidden states")
    program = recorder.assembler.finish(outputs)
    if len(stand_in.updates) != 1:
        raise NotRecordable("it updates the cache more than once")
    places = tuple(part is not None for part in parts) if parts is result else None
    return Recording(program, stand_in.updates[0][2], places)


def _noise(shape: Any, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, device="cpu").to(dtype)


def _random_call(signature: Signature, mask: Tensor, generator: torch.Generator) -> BlockCall:
    inputs = [_noise(shape, dtype, generator) for shape, dtype in input_types(signature)]
    inputs[0] *= 0.1  # so that rounding the sum does not hide what the block adds
    kinds = [kind for _, kind, _ in signature[1]]
    return BlockCall(signature, inputs, [_sealed()] * kinds.count(UNREAD), mask if MASK in kinds else None, None)


def _record(block: nn.Module, kind: type[nn.Module], signature: Signature, watch: Watch) -> Recording | str | None:
    """None if the recording gives other results than the block."""
    generator, callees = torch.Generator().manual_seed(0), Callees()

    def call() -> BlockCall:
        return _random_call(signature, _sealed(), generator)

    try:
        twin, first = _twin(block, kind), call()
        _check_attention(twin)
        try:
            with callees.following():
                checking.run_once(twin, first)
        except (RuntimeError, TypeError):  # it may need a mask or a past, which the trace will name
            _trace(_twin(block, kind), call(), watch.tensors)
            raise
        recording = _trace(_twin(block, kind), call(), watch.tensors)
        tries = (checking.agrees(_twin(block, kind), recording.program, call(), generator) for _ in range(_TRIES))
        return recording if any(tries) else None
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
