"""Replays a step as one CUDA graph: the traced operations, with the small ones fused and our own attention."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_quant_kernels.faults import NotRecordable
from hf_quant_kernels.graph.capture import Captured, GraphPool
from hf_quant_kernels.graph.tracer import Tracer
from hf_quant_kernels.kv_buffer import Heads, KVBuffer
from hf_quant_kernels.triton import unsupported_reason
from hf_quant_kernels.weight import FLOATS

from ..utils import compat
from .arguments import ModelCall
from .fp8_cache import Fp8Storage
from .guards import Guards
from .proxies import CausalMask, TensorProxy, check_idle
from .replicas import on_its_own_thread, replica_of
from .tracing import Attended, CacheProxy, Trace, trace

_LARGEST_HEAD = 256


def _implementation(model: nn.Module) -> str:
    """The text model's. Hub kernels are named by their repository."""
    name = str(getattr(model.config.get_text_config(), compat.ATTENTION_IMPLEMENTATION))  # type: ignore[operator, union-attr]
    if name.rpartition("/")[2].startswith(("flash_attention", "flash-attn", "vllm-flash-attn")):
        return "flash"
    if name not in ("sdpa", "eager"):
        raise NotRecordable(f"its attention is {name}, not sdpa, eager or FlashAttention")
    return name


class _Proxy(CacheProxy):
    """The cache and the attention function. Each attention becomes one node, which also appends to the cache."""

    def __init__(self, tracer: Tracer, state: Any, implementation: str, call: ModelCall) -> None:
        super().__init__(state.length)
        self._tracer, self._state, self._implementation = tracer, state, implementation
        self.holds_fp8 = [isinstance(layer, Fp8Storage) for layer in call.cache.layers]
        self.is_eager = implementation == "eager"
        self.attentions: list[Attended] = []
        self.new: tuple[Tensor, Tensor, int] | None = None
        self._cached, self._weights = (
            (TensorProxy.make(), TensorProxy.make()),
            TensorProxy.make() if self.is_eager else None,
        )

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.new is not None or any(earlier.layer == layer_idx for earlier in self.attentions):
            raise NotRecordable("it updates the cache more often than it attends")
        self.new = keys, values, layer_idx
        return self._cached

    def attend(
        self, query: Tensor, key: Any, value: Any, attention_mask: Any, scaling: float | None = None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        from hf_quant_kernels.triton.attention import AttentionCase, attend

        if self.new is None or key is not self._cached[0] or value is not self._cached[1]:
            raise NotRecordable("it does not attend to just what the cache holds")
        if type(attention_mask) is not CausalMask:
            raise NotRecordable("it makes a mask of its own")
        (keys, values, layer), self.new = self.new, None
        softcap, sinks = self._softcap_and_sinks(options)
        window = options.get("sliding_window") if self._implementation == "flash" else attention_mask.window
        check_idle(options)
        heads, (rows, count, tokens, size) = Heads.of(keys, values), query.shape
        if heads is None or (rows, tokens, size, query.dtype) != (heads.batch, 1, heads.key_size, heads.dtype):
            raise NotRecordable("its queries, keys and values are not laid out as usual")
        if heads.dtype not in FLOATS or max(size, heads.value_size) > _LARGEST_HEAD:
            raise NotRecordable(f"its heads are wider than {_LARGEST_HEAD}, or not of 16 or 32 bits")
        new = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, keys, values)]
        case = AttentionCase(
            heads.number,
            count // heads.number,
            size,
            heads.value_size,
            heads.dtype,
            tuple(stride for tensor in new for stride in tensor.stride()[:2]),
            float(size**-0.5 if scaling is None else scaling),
            float(softcap or 0),
            None if sinks is None else sinks.dtype,
            attention_mask.is_padded,
            self.holds_fp8[layer],
        )
        with self._tracer.paused():
            out = query.new_zeros(rows, 1, count, heads.value_size)
            self._tracer.add(attend, (*new, sinks, self._state.words, len(self.attentions)), [out], case=case)
        self.attentions.append(Attended(layer, heads, window, attention_mask.is_padded))
        return out, self._weights

    def _softcap_and_sinks(self, options: dict[str, Any]) -> tuple[float | None, Tensor | None]:
        if self._implementation != "sdpa":
            return options.pop("softcap", None), options.pop("s_aux", None)
        if "softcap" not in inspect.signature(sdpa_attention_forward).parameters:
            options.pop("softcap", None)  # it ignores this, and so must we
        return None, None


def _narrower(window: int | None, layer: Any) -> int | None:
    """Of the mask's window and the cache's."""
    return min(window or layer.sliding_window, layer.sliding_window) if layer.is_sliding else window


class _GraphStep:
    def __init__(self, traced: Trace, proxy: _Proxy, state: Any, pool: GraphPool) -> None:
        from hf_quant_kernels.graph.compiling import for_gpu

        self.attentions, self.result = proxy.attentions, traced.result
        self._holds_fp8 = [proxy.holds_fp8[attention.layer] for attention in proxy.attentions]
        self._graph, self._inputs, self._state, self._pool = for_gpu(traced.graph), traced.inputs, state, pool
        self._captured: Captured | None = None

    def run(self, call: ModelCall, pasts: list[KVBuffer], length: int) -> list[Tensor]:
        if [past.scales is not None for past in pasts] != self._holds_fp8:
            raise ValueError("This cache holds float8 in other layers than the one that the model last decoded with.")
        layers = call.cache.layers
        windows = [_narrower(attention.window, layers[attention.layer]) for attention in self.attentions]
        if (mask := call.mask) is not None:
            mask = (mask if mask.dtype == torch.int64 else mask.bool().long()).contiguous()
        with self._pool.in_turn():
            self._state.set(length, mask, pasts, windows)
            for name, own in self._inputs.items():
                own.copy_(call.inputs[name])
            if self._captured is None:
                self._graph.run()  # compiles and checks each kernel, which a capture cannot
                self._captured = self._pool.capture(self._graph.run)
            return [output.clone() for output in self._captured.replay()]


class CudaBackend:
    # Tracing, checking and capturing take about as long as this many eager steps.
    warmup_steps = 32
    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self._pool = GraphPool(device)

    def note(self, reason: str | None) -> str:
        if reason is None:
            return "The last token was replayed as a CUDA graph."
        return f"The last token ran without a CUDA graph, which is slower: {reason}."

    def record(self, model: nn.Module, call: ModelCall, guards: Guards) -> _GraphStep:
        if reason := unsupported_reason(call.device):
            raise NotRecordable(reason)
        return on_its_own_thread(self._record, model, call, guards, torch.cuda.current_stream(call.device))

    # Buffers that are made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _record(self, model: nn.Module, call: ModelCall, guards: Guards, stream: Any) -> _GraphStep:
        from hf_quant_kernels.triton.attention import AttentionState

        with torch.cuda.device(call.device), torch.cuda.stream(stream):
            tracer, state = Tracer(call.device), AttentionState(len(call.cache.layers), call.device)
            proxy = _Proxy(tracer, state, _implementation(model), call)
            traced = trace(model, replica_of(model), call, tracer, proxy, guards)
        if proxy.new is not None or not proxy.attentions:
            raise NotRecordable("it does not use transformers' attention interface")
        return _GraphStep(traced, proxy, state, self._pool)
