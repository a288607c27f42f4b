"""Records a block's step on a copy of its modules, and checks the program against the block itself."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_quant_kernels.cpu.assembler import Unsupported
from hf_quant_kernels.cpu.program import Program
from hf_quant_kernels.cpu.recorder import Recorder

from ..messages import warn
from .calls import MASK, UNREAD, Call, Signature, input_types, put_together
from .watch import Snapshot

_ATTENTION = "hf_quant_ext_recording"
_PAST = 5  # positions in the cache of a check
# Of what the block adds to its input. Rounding costs a few percent at most.
_TOLERANCE = 0.1
# A router whose best scores tie may rightly pick other experts than torch does.
_TRIES = 3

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
        raise Unsupported("it computes on positions, the mask or the cache")


def _sealed() -> Tensor:
    return torch.empty(0, device="cpu").as_subclass(_Sealed)


class _StandIn:
    """The cache and the attention function, during a recording."""

    def __init__(self, recorder: Recorder, mask: Tensor | None) -> None:
        self._recorder, self._past = recorder, (_sealed(), _sealed(), mask)
        self.updates: list[tuple[Tensor, Tensor, int]] = []

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(f"it reads the cache's {name}")

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates.append((keys, values, layer_idx))
        return self._past[:2]

    def attend(
        self, query: Tensor, key: Any, value: Any, attention_mask: Any, scaling: float | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        if len(self.updates) != 1 or list(map(id, (key, value, attention_mask))) != list(map(id, self._past)):
            raise Unsupported("it does not attend to just what the cache holds")
        for name, option in options.items():
            is_used = option if name in ("dropout", "softcap", "output_attentions") else False
            if type(option) is not _Sealed and (isinstance(option, Tensor) or is_used):
                raise Unsupported(f"its attention takes {name}")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        return self._recorder.attend(query, *self.updates[0][:2], scale), None


def _twin(module: nn.Module, kind: type[nn.Module]) -> Any:
    """The same tensors in new modules, without hooks. Other threads may be running the block meanwhile."""
    twin: Any = object.__new__(kind)
    children = {name: None if child is None else _twin(child, type(child)) for name, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children, _forward_hooks={}, _forward_pre_hooks={})
    vars(twin).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    return twin


def _trace(twin: Any, call: Call, constants: list[Tensor]) -> Recording:
    recorder = Recorder(call.inputs, constants)
    stand_in = _StandIn(recorder, call.mask)
    for state in (module.__dict__ for module in twin.modules()):
        if (implementation := getattr(state.get("config"), "_attn_implementation", "sdpa")) != "sdpa":
            raise Unsupported(f"its attention is {implementation}, not sdpa")
        if "config" in state:
            state.update(config=copy.copy(state["config"]), _stand_in=stand_in)
            state["config"]._attn_implementation_internal = _ATTENTION
    before = Snapshot([part for m in twin.modules() for part in (vars(m), m._parameters, m._buffers)])
    args, kwargs = put_together(call._replace(cache=stand_in))
    with recorder:
        result = type(twin).forward(twin, *args, **kwargs)
    if not before.holds():
        raise Unsupported("it changes its own attributes")
    parts = result if type(result) is tuple else (result,)
    outputs = [part for part in parts if part is not None]
    if not outputs or any(type(part) is not Tensor for part in outputs) or outputs[0].shape != call.inputs[0].shape:
        raise Unsupported("it returns more than hidden states")
    program = recorder.assembler.finish(outputs)
    if len(stand_in.updates) != 1:
        raise Unsupported("it updates the cache more than once")
    places = tuple(part is not None for part in parts) if parts is result else None
    return Recording(program, stand_in.updates[0][2], places)


class _FixedPast:
    """A cache with some random positions, which stay as they are."""

    def __init__(self, past: list[Tensor]) -> None:
        self._past = past

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        return [torch.cat(pair, 2) for pair in zip(self._past, (keys, values), strict=True)]


def _noise(shape: Any, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, device="cpu").to(dtype)


def _random_call(signature: Signature, mask: Tensor, generator: torch.Generator) -> Call:
    inputs = [_noise(shape, dtype, generator) for shape, dtype in input_types(signature)]
    inputs[0] *= 0.1  # so that rounding the sum does not hide what the block adds
    kinds = [kind for _, kind, _ in signature[1]]
    return Call(signature, inputs, [_sealed()] * kinds.count(UNREAD), mask if MASK in kinds else None, None)


def _error(twin: Any, program: Program, signature: Signature, generator: torch.Generator) -> float:
    batch, count, key_size, value_size, dtype = program.heads
    cache = _FixedPast([_noise((batch, count, _PAST, size), dtype, generator) for size in (key_size, value_size)])
    mask = (torch.arange(_PAST + 1, device="cpu") != 1).expand(batch, 1, 1, -1)
    call = _random_call(signature, mask, generator)
    args, kwargs = put_together(call._replace(cache=cache))
    result = type(twin).forward(twin, *args, **kwargs)
    expected = (result[0] if type(result) is tuple else result).float()
    if not expected.isfinite().all():
        raise Unsupported("it gives values that are not finite")
    found = program.run(call.inputs, call.mask, cache.update)[0].float()
    return float(((found - expected).norm(dim=-1) / (expected - call.inputs[0]).norm(dim=-1).clamp(min=1e-6)).median())


def record(block: nn.Module, kind: type[nn.Module], signature: Signature, constants: list[Tensor]) -> Recording | str:
    """`kind` is the block's own class. A string says why there is no recording."""
    generator = torch.Generator().manual_seed(0)
    try:
        recording = _trace(_twin(block, kind), _random_call(signature, _sealed(), generator), constants)
        if any(_error(_twin(block, kind), recording.program, signature, generator) < _TOLERANCE for _ in range(_TRIES)):
            return recording
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # if the block itself is at fault, its own forward will say so
        return f"recording it failed ({type(error).__name__}: {error})"
    warn(f"A recording of {kind.__name__} differs from the block itself, which will run instead, more slowly.")
    return "its recording gave other results"
