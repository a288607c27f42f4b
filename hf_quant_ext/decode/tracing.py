"""Traces one decoding step of a whole model, on its replica."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from transformers import PreTrainedModel

from hf_quant_kernels.faults import NotRecordable
from hf_quant_kernels.graph.nodes import Graph
from hf_quant_kernels.graph.tracer import Tracer
from hf_quant_kernels.kv_buffer import Heads, KVBuffer

from .arguments import MASK_NAME, PLAIN_TYPES, ModelCall
from .guards import Guards, Snapshot
from .origins import Callees
from .proxies import RECORDING, LengthProxy, Padding, TensorProxy
from .replicas import configs_of, use_attention
from .subclass import plain_class, positional_names


class Attended(NamedTuple):
    """One attention of a step."""

    layer: int  # in the cache
    heads: Heads
    window: int | None  # of its mask. The cache may have one too.
    is_padded: bool


class CacheProxy:
    """The cache, as far as making masks and positions needs it. Its length is a tensor, so no step bakes it in."""

    is_compileable, layers, is_sliding, is_linear, is_dummy = False, (), (), (), ()

    def __init__(self, length: Tensor) -> None:
        self._length = length

    def __getattr__(self, name: str) -> Any:
        raise NotRecordable(f"it reads the cache's {name}")

    def __len__(self) -> int:
        return 1

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._length

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[Any, Any]:
        return LengthProxy(), LengthProxy()


class _Attribute(NamedTuple):
    """A tensor that a model keeps from its prompt and hands back, such as Qwen2-VL's `rope_deltas`."""

    state: dict[str, Any]
    name: str


class Result(NamedTuple):
    """What the model returns. Its leaves are plain values, `_Attribute`s, and the classes `Tensor` and `CacheProxy`."""

    spec: TreeSpec
    leaves: list[Any]

    def of(self, outputs: Sequence[Tensor], cache: Any) -> Any:
        tensors = iter(outputs)

        def value(leaf: Any) -> Any:
            if type(leaf) is _Attribute:
                return leaf.state.get(leaf.name)
            return next(tensors) if leaf is Tensor else cache if leaf is CacheProxy else leaf

        return tree_unflatten(list(map(value, self.leaves)), self.spec)


class Recording(Protocol):
    """A step, as a back end replays it."""

    attentions: list[Attended]
    result: Result

    def run(self, call: ModelCall, pasts: list[KVBuffer], length: int) -> list[Tensor]:
        """Writes the new keys and values after the `pasts`, without counting them. The caller may keep the outputs."""


class Trace(NamedTuple):
    graph: Graph
    inputs: dict[str, Tensor]  # those that the graph reads. It reads these very tensors.
    result: Result


def _kept_tensors(model: nn.Module) -> dict[int, _Attribute]:
    states = [vars(module) for module in model.modules() if isinstance(module, PreTrainedModel)]
    return {id(x): _Attribute(state, name) for state in states for name, x in state.items() if type(x) is Tensor}


def _check_outputs(replica: nn.Module, call: ModelCall) -> None:
    for settings in (call.settings, *map(vars, configs_of(replica))):
        for name in ("output_hidden_states", "output_attentions", "output_router_logits"):
            if settings.get(name) or settings.get(f"_{name}"):
                raise NotRecordable(f"{name} is on")


def trace(model: nn.Module, replica: Any, call: ModelCall, tracer: Tracer, proxy: CacheProxy, guards: Guards) -> Trace:
    """The `proxy` stands for the cache and the attention function. The guards gain all that the step has called."""
    _check_outputs(replica, call)
    if MASK_NAME not in positional_names(plain_class(model)):
        raise NotRecordable("it takes no attention mask")
    use_attention(replica, RECORDING, proxy)
    inputs = {name: tensor.new_empty(tensor.shape).copy_(tensor) for name, tensor in call.inputs.items()}
    # A mask of ones means the same as none, so one recording serves both.
    given = call.settings | inputs | {call.cache_name: proxy, MASK_NAME: Padding.make()}
    given |= {name: TensorProxy.make() for name in call.growing}
    before, callees, kept = Snapshot.of_attributes(replica), Callees(), _kept_tensors(model)
    try:
        with callees.following(), tracer:
            returned = type(replica).forward(replica, **given)
        if not before.holds():
            raise NotRecordable("it changes its own attributes")
        leaves, spec = tree_flatten(returned)
        leaves = [kept.get(id(leaf), leaf) for leaf in leaves]
        if other := set(map(type, leaves)) - {*PLAIN_TYPES, Tensor, _Attribute, type(proxy)}:
            raise NotRecordable(f"it returns a {other.pop().__name__}")
        graph = tracer.finish([leaf for leaf in leaves if type(leaf) is Tensor])

        def is_read(tensor: Tensor) -> bool:
            return tracer.ref(tensor).buffer in graph.held

        callees.names -= {x.name for x in leaves if type(x) is _Attribute and not is_read(x.state[x.name])}
    finally:
        guards.cover(callees.bindings, callees.names)
    result = Result(spec, [Tensor if type(x) is Tensor else CacheProxy if x is proxy else x for x in leaves])
    return Trace(graph, {name: tensor for name, tensor in inputs.items() if is_read(tensor)}, result)
