"""`LLM(folder, quantization="hqq")`: weight-only checkpoints on our kernels."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import hf_quant_kernels as kernels
from hf_quant_kernels import QuantizedWeight

from ...formats import (
    OUR_KEY,
    CheckpointError,
    CompressedCodec,
    HqqCodec,
    HqqExtCodec,
    UnsupportedCheckpoint,
    reader_for,
)
from . import shards

_PLACES: dict[Any, int] = {"q": 0, "k": 1, "v": 2}


class HqqConfig(QuantizationConfig):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        reader = reader_for(config)
        schemes = reader.schemes()
        if not all(scheme.is_weight_only_integer or scheme.is_trellis for scheme in schemes):
            raise UnsupportedCheckpoint(
                'quantization="hqq" serves weight-only checkpoints. Leave the argument out for this one.'
            )
        if any(scheme.reordered for scheme in schemes):
            raise UnsupportedCheckpoint(
                'quantization="hqq" runs no groups in activation order. Convert this checkpoint.'
            )
        if reader.rotates:  # vLLM's names are no guide to the config, and the tensors do not show a rotation
            raise UnsupportedCheckpoint('quantization="hqq" runs nothing that was made with rotate=True.')
        self.names = shards.HQQ_NAMES if config["quant_method"] == HqqCodec.name else shards.PACKED_NAMES
        self.asymmetric = all(scheme.zero_point != "none" for scheme in schemes)
        self.packs_head = bool(config.get(OUR_KEY, {}).get("packed_head"))

    @classmethod
    def get_name(cls) -> str:
        return "hqq"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "HqqConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, config: dict[str, Any], asked: str | None, *args: Any, **kwargs: Any
    ) -> str | None:
        method = config.get("quant_method")
        return "hqq" if method == HqqExtCodec.name or (method == CompressedCodec.name and asked == "hqq") else None

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase) or (isinstance(layer, ParallelLMHead) and self.packs_head):
            return HqqLinearMethod(self, prefix)
        if type(layer).__name__ in ("FusedMoE", "RoutedExperts", "SharedFusedMoE"):
            raise UnsupportedCheckpoint(
                'quantization="hqq" does not run experts. Quantize with integer zeros, and leave it out.'
            )
        return None


class HqqLinearMethod(LinearMethodBase):
    """Each parameter only collects its stored tensor. They are decoded, cut and joined once all have arrived."""

    def __init__(self, config: HqqConfig, name: str) -> None:
        self.config, self.name = config, name
        self.stored: dict[tuple[int, ...], dict[str, Tensor]] = {}  # by the logical matrices that each covers

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        self.width, self.local_width = input_size, input_size_per_partition
        self.height, self.local_heights = output_size, output_partition_sizes
        for name in self.config.names:
            parameter: Any = nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
            parameter.weight_loader = functools.partial(self._collect, name)
            layer.register_parameter(name, parameter)

    def _collect(self, name: str, parameter: Tensor, tensor: Tensor, shard: Any = None, **unused: Any) -> None:
        covers = range(len(self.local_heights)) if shard is None else shard if isinstance(shard, tuple) else [shard]
        self.stored.setdefault(tuple(_PLACES.get(part, part) for part in covers), {})[name] = tensor.to(
            "cpu", copy=True
        )

    def _cuts(self, layer: LinearBase) -> list[shards.Cut]:
        if isinstance(layer, ParallelLMHead):
            rows = layer.shard_indices
            return [shards.Cut(layer.org_vocab_size, rows.org_vocab_start_index, rows.org_vocab_end_index)]
        heights = list(getattr(layer, "output_sizes", None) or [self.height])
        if hasattr(layer, "total_num_kv_heads"):  # where ranks outnumber these heads, `output_sizes` counts each copy
            heights[1:3] = [height // layer.num_kv_head_replicas for height in heights[1:3]]
        places = [
            layer.tp_rank * (height // local) // layer.tp_size
            for height, local in zip(heights, self.local_heights, strict=True)
        ]
        return [
            shards.Cut(h, p * local, (p + 1) * local)
            for h, p, local in zip(heights, places, self.local_heights, strict=True)
        ]

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if hasattr(layer, "packed_parts"):
            return
        cuts, stored = self._cuts(layer), []
        if sorted(place for covers in self.stored for place in covers) != list(range(len(cuts))):
            raise CheckpointError(f"The checkpoint lacks weights for {self.name}")
        for covers, tensors in sorted(self.stored.items(), key=lambda item: item[0]):
            shape = (sum(cuts[place].height for place in covers), self.width)
            stored.append(
                (shards.decode(self.name, tensors, shape, self.config.asymmetric), [cuts[place] for place in covers])
            )
        first = 0 if self.local_width == self.width else layer.tp_rank * self.local_width
        device, dtype = layer.weight.device, layer.weight.dtype
        parts = shards.local_weights(stored, (first, first + self.local_width))
        layer.packed_parts = [p.to(device) if isinstance(p, QuantizedWeight) else p.to(device, dtype) for p in parts]
        self.stored.clear()
        for part in layer.packed_parts:
            if isinstance(part, QuantizedWeight):  # the first-use check must not fall inside a graph capture
                kernels.choose("auto", part.scheme, part.in_features, dtype, device)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = [
            kernels.linear(x, p) if isinstance(p, QuantizedWeight) else F.linear(x, p) for p in layer.packed_parts
        ]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        if out.shape[-1] != sum(self.local_heights):  # vLLM pads the vocabulary
            out = F.pad(out, (0, sum(self.local_heights) - out.shape[-1]))
        return out if bias is None else out + bias


def register() -> None:
    if missing := HqqConfig.__abstractmethods__ | HqqLinearMethod.__abstractmethods__:
        raise TypeError(f"it requires {', '.join(sorted(missing))}")
    register_quantization_config("hqq")(HqqConfig)
