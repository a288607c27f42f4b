"""Decides what becomes of each tensor of a template: it gets our codes, is rounded plainly, or is copied."""

import collections
import re
import warnings
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor, nn
from transformers.utils import logging

from ...algorithms.ggml_types import BLOCK
from ...checkpoints.gguf_file import GgufFile, StoredTensor
from ...model.selection import Selection
from ...model.structure import ROUTER, Layer, kept_parts
from ...nn import ExpandingWeight, expanded, float_weight
from ...utils import workspace
from ...utils.errors import WrongTemplate
from ...utils.messages import family, format_names
from .lines import SHORTEST, LineIndex, Match, Run, Source
from .small_tensors import changed_tensors

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# llama.cpp leaves these in floating point: it does not multiply by them, or they steer the model.
_NEVER_QUANTIZED = re.compile(
    r"_norm|ffn_gate_inp|ffn_router|engram_gate|altup|laurel|per_layer_model_proj|position_embd|token_types"
    r"|conv1d|[._]conv\.|conv_|time_mix_(first|[wvag]\d|decay_w|lerp)|attn_rel_b|indexer|hc_|mudd_"
)
_ABSENT, _ACROSS = "the template does not hold it", "the template holds it along another axis"


def bytes_of(tensor: StoredTensor) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to it
        return torch.from_numpy(numpy.frombuffer(tensor.data, numpy.uint8))


def values_of(tensor: StoredTensor) -> Tensor:
    return bytes_of(tensor).view(FLOAT_DTYPES[tensor.kind]).view(tensor.shape)


def _may_be_quantized(tensor: StoredTensor) -> bool:
    is_matrix = len(tensor.shape) > 1 and tensor.shape[-1] % BLOCK == 0 and tensor.name.endswith("weight")
    return is_matrix and not _NEVER_QUANTIZED.search(tensor.name)


def _in_order(tensor: StoredTensor) -> tuple[int, list[int]]:
    """As the model has them: the embedding, the blocks, the head."""
    part = 0 if "embd" in tensor.name else 2 if tensor.name == "output.weight" else 1
    return part, [int(number) for number in re.findall(r"\d+", tensor.name)]


def _reorder_columns(layer: Layer, order: Tensor) -> None:
    """The layer takes its inputs in the file's order from now on, so its blocks are solved as they will be stored."""
    module = layer.slot.module
    reordered = expanded(module.weight.data).index_select(
        0 if layer.slot.transposed else 1, order.to(module.weight.device)
    )
    spilled = workspace.current().spill(f"reordered.{layer.name}", {"weight": reordered})["weight"]
    module.weight = nn.Parameter(spilled.to(reordered.device), False)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(-1, order.to(inputs[0].device)))


class Placement:
    """Raises WrongTemplate for a template of another model. It drops the layers that the file has no use for."""

    def __init__(self, file: GgufFile, model: Any, selection: Selection) -> None:
        self._path, self._selection = file.paths[0], selection
        self.rows: dict[str, list[Run]] = {}  # for the tensors that get our codes
        self.lacking: list[str] = []  # the model has no such weights
        self.uncalibrated: list[str] = []  # it has, but not as rows of a layer
        self._read_model(model)
        floats = sorted((x for x in file.tensors if x.kind in FLOAT_DTYPES and len(x.data)), key=_in_order)
        matrices, index = [x for x in floats if len(x.shape) > 1], LineIndex(self._weights)
        found = {x.name: index.match(values_of(x)) for x in logging.tqdm(matrices, desc="Matching", unit="tensor")}
        self._matches = {name: match for name, match in found.items() if match}
        self._used: dict[str, list[tuple[str, Run]]] = collections.defaultdict(list)
        for name, match in self._matches.items():
            for run in match.runs:
                self._used[run.source.name].append((name, run))
        unmatched = [x for x in matrices if x.name not in self._matches]
        self._check_matrices(unmatched, index)
        small = {x.name: values_of(x) for x in floats if x.name not in self._matches and not _may_be_quantized(x)}
        if changed := changed_tensors(small, (x for name, x in self._everything.items() if name not in self._used)):
            self._refuse(changed)
        self._place(list(filter(_may_be_quantized, matrices)))

    def _read_model(self, model: Any) -> None:
        """Without its towers, which llama.cpp keeps in a file of their own."""
        towers = tuple(f"{name}." for name, reason in kept_parts(model).items() if reason != ROUTER)
        by_weight = {id(getattr(*layer.slot)): layer for layer in self._selection.layers}
        self._layers: dict[str, Layer] = {}
        self._everything: dict[str, Tensor] = {}
        for key, weight in model.named_parameters():
            if key.startswith(towers) or not weight.is_floating_point():
                continue
            if layer := by_weight.get(id(weight)):
                self._layers[layer.name], self._everything[layer.name] = layer, float_weight(layer.slot)
            else:
                self._everything[key] = weight.data
        self._weights = {
            name: x for name, x in self._everything.items() if x.dim() in (2, 3) and max(x.shape[-2:]) >= SHORTEST
        }

    def _refuse(self, names: list[str]) -> NoReturn:
        raise WrongTemplate(
            f"{self._path} is damaged, or is not this model's: the values of {format_names(names, 4)} differ. Each "
            "fine-tune needs a float GGUF of its own."
        )

    def _check_matrices(self, unmatched: list[StoredTensor], index: LineIndex) -> None:
        """Either side may have weights of its own. If both have, and of one width, they are the same ones changed."""
        unused = [weight for name, weight in self._weights.items() if name not in self._used]
        widths = {weight.shape[-1] for weight in unused if min(weight.shape[-2:]) >= BLOCK}
        differing = [x.name for x in unmatched if _may_be_quantized(x) and x.shape[-1] in widths]
        if differing or not self._used.keys() & self._layers.keys():
            self._refuse(differing or [x.name for x in unmatched] or ["all its tensors"])
        for name, match in self._matches.items():
            if match.padding and self._has_blanked_lines(match, index):
                self._refuse([name])

    def _has_blanked_lines(self, match: Match, index: LineIndex) -> bool:
        """Whether it has more lines of zeros than the model, while lines of the model's are missing from the file."""
        blank = missing = 0
        for source in (run.source for run in match.runs):
            filled = index.filled_lines(source)
            used = sum(len(run.lines) for _, run in self._used[source.name] if run.source == source)
            blank, missing = blank + int((~filled).sum()), missing + int(filled.sum()) - used
        return match.padding > blank and missing > 0

    def _column_order(self, tensor: StoredTensor, match: Match) -> Tensor | None:
        """If it is one layer, with only its columns moved."""
        (run, *others), layer = match.runs, self._layers.get(match.runs[0].source.name)
        if others or layer is None or layer.shape != tensor.shape or len(self._used[layer.name]) > 1:
            return None
        is_linear = not (layer.is_experts or layer in self._selection.tables)
        is_permutation = len(run.lines.unique()) == tensor.shape[-1] and bool((run.factors == 1).all())
        return run.lines if match.by_columns and run.source.by_columns and is_linear and is_permutation else None

    def _as_rows(self, tensor: StoredTensor, match: Match) -> list[Run] | None:
        """Its rows as those of layers, if they are."""
        if (order := self._column_order(tensor, match)) is not None:
            layer, rows = self._layers[match.runs[0].source.name], torch.arange(tensor.shape[0])
            _reorder_columns(layer, order)
            return [Run(Source(layer.name, 0, False), rows, rows, torch.ones(len(rows)))]
        are_rows = all(not run.source.by_columns and run.source.name in self._layers for run in match.runs)
        return match.runs if are_rows and not match.by_columns else None

    def _place(self, tensors: list[StoredTensor]) -> None:
        chosen = self._selection.schemes
        roles = {family(name) for name in self._matches}
        # A converter writes in float32 what must stay so, unless it is asked to write everything that way.
        self.lacking = [
            x.name for x in tensors if x.name not in self._matches and (x.kind != "F32" or family(x.name) in roles)
        ]
        sources = {x: {run.source.name for run in match.runs} for x, match in self._matches.items()}
        wanted = [
            x
            for x in tensors
            if x.name in sources and all(name in chosen or name not in self._layers for name in sources[x.name])
        ]
        as_rows = {x.name: self._as_rows(x, self._matches[x.name]) for x in wanted}
        # Calibration makes up for each layer's error, so a layer must reach the file with its codes or not at all.
        across = {name for tensor, runs in as_rows.items() if runs is None for name in sources[tensor]}
        for tensor in wanted:
            if (runs := as_rows[tensor.name]) and across.isdisjoint(sources[tensor.name]):
                self.rows[tensor.name] = runs
            elif tensor.kind != "F32" or sources[tensor.name] & self._layers.keys():
                self.uncalibrated.append(tensor.name)
        placed = {run.source.name for runs in self.rows.values() for run in runs}
        for layer in (layer for layer in self._selection.chosen() if layer.name not in placed):
            if isinstance(weight := getattr(*layer.slot), ExpandingWeight):
                chosen[layer.name] = weight.scheme  # it keeps its codes, which spares a float copy
            else:
                self._selection.skip(layer, _ACROSS if layer.name in across else _ABSENT)
