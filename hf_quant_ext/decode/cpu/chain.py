"""Replays a step on a CPU: the recordings of neighbouring blocks, the final norm and the head, in one call of C."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from hf_quant_kernels.cpu.prefetch import PrefetchTrial
from hf_quant_kernels.faults import NotRecordable
from hf_quant_kernels.graph.nodes import Graph, Node, Ref
from hf_quant_kernels.graph.tracer import Tracer
from hf_quant_kernels.kv_buffer import KVBuffer
from hf_quant_kernels.replay.program import Context, Program, run_all

from ..arguments import ModelCall
from ..guards import Guards
from ..proxies import CausalMask
from ..replicas import on_its_own_thread, replica_of
from ..subclass import positional_names
from ..tracing import Attended, CacheProxy, Trace, trace
from .blocks import ReplayedBlock, ReplayedNormOrHead
from .calls import Signature, take_apart
from .lm_head import signature_of, suits_c


class _Called(NamedTuple):
    """In a trace, the operation of a module that has recordings of its own."""

    module: Any
    signature: Signature
    mask: CausalMask | None  # a block's


def _stand_in_for_block(tracer: Tracer, proxy: CacheProxy, block: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    def with_a_cache(value: Any) -> Any:
        return DynamicCache() if value is proxy else value

    names = positional_names(block.plain_class)
    call = take_apart(names, tuple(map(with_a_cache, args)), {key: with_a_cache(x) for key, x in kwargs.items()})
    if isinstance(call, str):
        raise NotRecordable(call)
    if list(map(type, call.masks)) != [CausalMask]:
        raise NotRecordable("it makes a mask of its own")
    with tracer.paused():
        out = torch.zeros_like(call.inputs[0])
        tracer.add(_Called(block, call.signature, call.masks[0]), call.inputs, [out])
    return out


def _trace_norm_or_head(tracer: Tracer, module: nn.Module, replica: nn.Module, hidden: Tensor) -> Tensor:
    if not suits_c(module, hidden):
        return type(replica).forward(replica, hidden)
    hidden = hidden.contiguous()
    with tracer.paused():
        out = hidden.new_zeros(*hidden.shape[:-1], getattr(module, "out_features", hidden.shape[-1]))
        tracer.add(_Called(module, signature_of(module, hidden), None), [hidden], [out])
    return out


class _Link(NamedTuple):
    program: Program
    attention: int | None  # among the step's
    reads: list[Ref]
    out: Ref


class _Chain:
    """The operation of a node that runs several programs. What passes between them stays in its own buffers."""

    def __init__(self, links: list[_Link], contexts: list[Context]) -> None:
        self._contexts = contexts  # by attention, filled anew for each step
        made = {link.out.buffer: torch.empty_like(link.program.outputs[0]) for link in links[:-1]}
        self.reads = list(dict.fromkeys(ref for link in links for ref in link.reads if ref.buffer not in made))
        self._between, self._last = list(made.values()), links[-1].program.outputs[0]
        # Each link's inputs and its output, as places among the node's inputs, those buffers and the node's output.
        places = {buffer: len(self.reads) + at for at, buffer in enumerate([*made, links[-1].out.buffer])}
        self._links = [
            (link, [places.get(ref.buffer) or self.reads.index(ref) for ref in (*link.reads, link.out)])
            for link in links
        ]
        self._trial = PrefetchTrial()
        self._addresses = list(map(Tensor.data_ptr, self._between))

    def __call__(self, *inputs: Tensor) -> Tensor:
        out = torch.empty_like(self._last)
        addresses, contexts = [*map(Tensor.data_ptr, inputs), *self._addresses, out.data_ptr()], self._contexts
        calls = [
            program.call_on([addresses[at] for at in places], () if attention is None else (contexts[attention],))
            for (program, attention, _, _), places in self._links
        ]
        self._trial.run(lambda: run_all(*calls))
        return out


class _ChainStep:
    def __init__(self, traced: Trace, length: Tensor, guards: Guards) -> None:
        self.attentions: list[Attended] = []
        self.result, self._inputs, self._length = traced.result, traced.inputs, length
        self._contexts: list[Context] = []
        nodes: list[Node] = []
        graph = traced.graph
        for is_called, group in itertools.groupby(graph.nodes, lambda node: type(node.op) is _Called):
            run = list(group)
            nodes += self._chains(run, graph, guards) if is_called else run
        if not self.attentions:
            raise NotRecordable("it has no blocks that C can run")
        self._graph = Graph(nodes, graph.held, graph.outputs)
        self._reads_length = any(held.data_ptr() == length.data_ptr() for held in self._graph.held.values())

    def _chains(self, run: list[Node], graph: Graph, guards: Guards) -> list[Node]:
        """A chain ends where a result is needed by more than the next module, or only in part."""
        readers = [ref for node in graph.nodes for ref in node.reads] + list(graph.outputs)
        chains, links = [], []
        for node, following in itertools.zip_longest(run, run[1:]):
            links.append(self._link(node, guards))
            (out,) = node.outputs
            uses = [ref for ref in readers if ref.buffer == out.buffer]
            if following is None or uses != following.reads[:1] or uses[0].numel != out.numel:
                chain, links = _Chain(links, self._contexts), []
                chains.append(Node(chain, tuple(chain.reads), {}, node.outputs))
        return chains

    def _link(self, node: Node, guards: Guards) -> _Link:
        module, signature, mask = node.op
        if isinstance(found := module._replayer.look_up(module, signature), str):
            raise NotRecordable(found)
        guards.cover(module._replayer.guards.bindings)
        program, (out,) = found.program, node.outputs
        if found.graph_break or found.places or (program.outputs[0].shape, program.outputs[0].dtype) != out[2:0:-1]:
            raise NotRecordable("its blocks do not run wholly in C, or return more than hidden states")
        if mask is None:
            return _Link(program, None, node.reads, out)
        (source,), (attention,) = found.sources, program.attentions
        if source.mask is None or any(earlier.layer == source.layer for earlier in self.attentions):
            raise NotRecordable("a block ignores its mask, or shares its layer of the cache")
        self.attentions.append(Attended(source.layer, attention.heads, mask.window, mask.is_padded))
        return _Link(program, len(self.attentions) - 1, node.reads, out)

    def run(self, call: ModelCall, pasts: list[KVBuffer], length: int) -> list[Tensor]:
        for name, own in self._inputs.items():
            own.copy_(call.inputs[name])
        if self._reads_length:
            self._length.fill_(length)
        padding = None if call.mask is None or call.mask.all() else call.mask
        mask_for = functools.cache(functools.partial(_mask, padding))
        self._contexts[:] = [
            Context(past, mask_for(past.length + 1, attention.window, attention.is_padded), None)
            for attention, past in zip(self.attentions, pasts, strict=True)
        ]
        try:
            return self._graph.run()
        finally:
            self._contexts.clear()  # or the cache would outlive its text


def _mask(padding: Tensor | None, positions: int, window: int | None, is_padded: bool) -> Tensor | None:
    """Boolean [batch or 1, 1, 1, positions], for the last positions of the text. None if it hides nothing."""
    shown = padding[:, -positions:].bool() if is_padded and padding is not None else None
    if window is not None and positions > window:
        recent = torch.arange(positions, device="cpu")[None] >= positions - window
        shown = recent if shown is None else shown & recent
    return None if shown is None else shown[:, None, None]


class CpuBackend:
    warmup_steps = 0  # its blocks would be recorded in any case
    is_asynchronous = False

    def __init__(self, device: torch.device) -> None:
        self._blocks = 0

    def note(self, reason: str | None) -> str | None:
        """Without a chain, each block says how it ran."""
        return None if reason else f"For the last token, {self._blocks} of {self._blocks} blocks were replayed in C."

    def record(self, model: nn.Module, call: ModelCall, guards: Guards) -> _ChainStep:
        if not any(isinstance(module, ReplayedBlock) for module in model.modules()):
            raise NotRecordable("it has no blocks that C can run")
        step = _ChainStep(*on_its_own_thread(self._trace, model, call, guards), guards)
        self._blocks = len(step.attentions)
        return step

    @torch.inference_mode(False)
    @torch.no_grad()
    def _trace(self, model: nn.Module, call: ModelCall, guards: Guards) -> tuple[Trace, Tensor]:
        length = torch.zeros((), dtype=torch.int64, device="cpu")
        tracer, proxy, replica = Tracer(call.device), CacheProxy(length), replica_of(model)
        module: Any
        for name, module in model.named_modules(remove_duplicate=False):
            own = replica.get_submodule(name)
            if issubclass(type(module), ReplayedBlock):
                own.forward = functools.partial(_stand_in_for_block, tracer, proxy, module)
            elif issubclass(type(module), ReplayedNormOrHead):
                own.forward = functools.partial(_trace_norm_or_head, tracer, module, own)
        try:
            return trace(model, replica, call, tracer, proxy, guards), length
        finally:
            for module in replica.modules():
                vars(module).pop("forward", None)  # a cycle, which would keep the model's tensors for the collector
