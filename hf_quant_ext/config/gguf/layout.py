"""The tensors that a GGUF file will have, and the model's layers behind each."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from transformers import PreTrainedConfig

from hf_quant_kernels import Scheme

from ...algorithms.ggml_types import GgmlType, type_with

# A tensor's entry in the header, and the padding after its data, at most.
_ENTRY_BYTES = 64 + 56 + 32


class FileTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    float_bytes: int
    layers: tuple[str, ...] = ()  # whose rows it holds
    is_rounded_plainly: bool = False  # from a template's own values


class Layout(NamedTuple):
    tensors: list[FileTensor]
    metadata_bytes: int
    config: PreTrainedConfig  # the language model's

    def groups(
        self, schemes: Mapping[str, Scheme], joins_gates: bool = False
    ) -> list[tuple[list[str], list[FileTensor]]]:
        """The chosen layers, with their tensors. Those that are joined, in the model or in the file, have one type.

        Args:
            joins_gates: Each gate goes with its up projection. On CUDA, llama.cpp fuses them if they have one type.
        """
        groups: list[tuple[list[str], list[FileTensor]]] = []
        chosen = {tensor.name: [name for name in tensor.layers if name in schemes] for tensor in self.tensors}
        for tensor in self.tensors:
            if not (own := chosen[tensor.name]):
                continue
            if joins_gates:
                own = list(dict.fromkeys([*own, *chosen.get(tensor.name.replace(".ffn_gate", ".ffn_up"), [])]))
            layers, tensors = list(own), [tensor]
            for joined in [group for group in groups if not set(own).isdisjoint(group[0])]:
                groups.remove(joined)
                layers, tensors = list(dict.fromkeys([*joined[0], *layers])), [*joined[1], *tensors]
            groups.append((layers, tensors))
        return groups

    def types(self, schemes: Mapping[str, Scheme], plain: Mapping[str, GgmlType]) -> dict[str, GgmlType]:
        """Of the quantized tensors. `schemes` are the layers', and `plain` has the types of those without a layer."""
        types = {tensor.name: plain[tensor.name] for tensor in self.tensors if tensor.is_rounded_plainly}
        for layers, tensors in self.groups(schemes):
            types |= {tensor.name: type_with(schemes[layers[0]], tensor.shape[-1]) for tensor in tensors}
        return types

    def nbytes(self, types: Mapping[str, GgmlType]) -> int:
        """The file's size, from above."""
        sizes = (types[x.name].nbytes(math.prod(x.shape)) if x.name in types else x.float_bytes for x in self.tensors)
        return self.metadata_bytes + _ENTRY_BYTES * len(self.tensors) + sum(sizes)
