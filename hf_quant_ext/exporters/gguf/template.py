"""`--like`: a float GGUF that llama.cpp's own converter wrote, with our codes in place of its matrices."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...algorithms.ggml_types import GgmlType
from ...algorithms.solve import check_finite
from ...checkpoints.gguf_file import GgufFile, StoredTensor
from ...config.gguf import PLAIN_SOLVER, GgufConfig
from ...config.gguf.layout import FileTensor, Layout
from ...formats import CheckpointError
from ...model.selection import Selection
from ...model.structure import find_layers
from ...nn import Packed
from ...utils.messages import format_names, with_layer_name
from ..base import Rounding
from . import blocks
from .container import GgufContainer, Output, sampling_defaults
from .lines import Run
from .placement import FLOAT_DTYPES, Placement, bytes_of, values_of

# A converter takes these over from a model that was published in them, and others that are no weights at all.
_COPIED_TYPES = ("MXFP4", "NVFP4", "I8", "I16", "I32", "I64")
_REPLACED_KEYS = ("general.architecture", "general.alignment", "split.")


class TemplateExporter(GgufContainer):
    def __init__(self, path: Path, source: Path, config: GgufConfig) -> None:
        """Reads only the template's header. `config` will compare it with the weights, before any is solved."""
        super().__init__(config)
        self.file, self._sampling = GgufFile(path), sampling_defaults(source)
        if self.file.get("general.type") in ("mmproj", "adapter") or self.file.get("general.architecture") == "clip":
            raise CheckpointError(f"{path} holds a projector or an adapter. --like takes the language model's file.")
        if rounded := [x for x in self.file.tensors if x.kind not in (*FLOAT_DTYPES, *_COPIED_TYPES)]:
            raise CheckpointError(
                f"{path} is quantized already, with {rounded[0].kind} tensors. --like takes a BF16, F16 or F32 file."
            )
        self._placement: Placement
        config.find_layout = lambda *given: self._layout(*given)  # a copy of the config would copy a method's owner

    def _layout(self, model: nn.Module, selection: Selection) -> Layout:
        self._placement = placement = Placement(self.file, model, selection)
        plain, tensors = {*placement.lacking, *placement.uncalibrated}, []
        for tensor in self.file.tensors:
            layers = tuple(dict.fromkeys(run.source.name for run in placement.rows.get(tensor.name, ())))
            tensors.append(FileTensor(tensor.name, tensor.shape, len(tensor.data), layers, tensor.name in plain))
        header = self.file.nbytes - sum(len(tensor.data) for tensor in self.file.tensors)
        return Layout(tensors, header, model.config.get_text_config())  # type: ignore[union-attr, operator]

    def write(self, model: PreTrainedModel, path: Path, name: str, requantize: bool) -> Rounding:
        holders = {layer.name: holder for layer in find_layers(model) if (holder := layer.slot.holder)}
        config, placement = model.hf_quantizer.quantization_config, self._placement
        types = config.tensor_types({name: holder.scheme for name, holder in holders.items()})
        outputs = []
        for tensor in self.file.tensors:
            encode: Callable[[], Tensor]
            if (kind := types.get(tensor.name)) is None:
                encode = functools.partial(bytes_of, tensor)
            elif tensor.name in placement.rows:
                encode = functools.partial(_with_our_codes, tensor, kind, placement.rows[tensor.name], holders)
            else:
                encode = functools.partial(_rounded_plainly, tensor, kind)
            outputs.append(Output(tensor.name, tensor.shape, kind.name if kind else tensor.kind, encode))
        self._write(path, self.file.get("general.architecture"), self._describe, outputs)
        reasons = {"the model lacks them": placement.lacking, "they are no layer's rows": placement.uncalibrated}
        for reason, names in reasons.items():
            if names:
                self.notes.append(f"These are rounded without calibration, as {reason}: {format_names(names, 12)}.")
        return Rounding()

    def _describe(self, writer: Any) -> None:
        kinds, own = self._gguf.GGUFValueType, writer.kv_data[0]
        for key, (value, kind, item) in self.file.fields.items():
            # The gguf package writes no empty list.
            if key not in own and not key.startswith(_REPLACED_KEYS) and value not in ([], ()):
                writer.add_key_value(key, value, kinds(kind), None if item is None else kinds(item))
        self._add_sampling(writer, {key: value for key, value in self._sampling.items() if key not in own})


def _with_our_codes(tensor: StoredTensor, kind: GgmlType, runs: list[Run], holders: dict[str, Packed]) -> Tensor:
    """A row that no run fills is padding, and a block of zero bytes holds zeros."""
    width = tensor.shape[-1]
    data = torch.zeros(torch.Size(tensor.shape[:-1]).numel(), kind.nbytes(width), dtype=torch.uint8)
    for run in runs:
        weight = holders[run.source.name].packed.map(Tensor.detach)
        matrix = (weight.expert(run.source.matrix) if len(weight.shape) == 3 else weight).to("cpu")
        slabs = (part.split(blocks.rows_at_once(width)) for part in (run.places, run.lines, run.factors))
        with with_layer_name(run.source.name):
            for places, lines, factors in zip(*slabs, strict=True):
                data[places] = blocks.BLOCK_TYPES[kind.name].encode(matrix.rows(lines), factors)
    return data


def _rounded_plainly(tensor: StoredTensor, kind: GgmlType) -> Tensor:
    encoded = []
    with with_layer_name(tensor.name):
        for rows in values_of(tensor).flatten(0, -2).split(blocks.rows_at_once(tensor.shape[-1])):
            check_finite(rows)
            encoded.append(
                blocks.BLOCK_TYPES[kind.name].encode(PLAIN_SOLVER.solve(rows, kind.scheme, rows.dtype, None))
            )
    return torch.cat(encoded)
