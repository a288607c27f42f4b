"""Tries each of a runtime's settings on the empty model."""

import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from ..calibration.activations.kv_cache import attention_modules
from ..calibration.effort import effort_of, estimated_seconds
from ..checkpoints.card import compatibility
from ..checkpoints.examination import Examination
from ..config import METHODS, ExtConfig
from ..config.gguf import GgufConfig
from ..data.samples import takes_tokens
from ..exporters import MlxExporter
from ..formats import OUR_KEY, CompressedCodec
from ..model.embeddings import can_stand_alone, token_tables
from ..model.naming import StoredNames
from ..model.selection import Selection
from ..model.structure import output_head, wanted_dtypes
from ..quantization.budgets import select_within
from ..quantization.memory_plan import MemoryPlan
from ..quantization.sizes import Sizes
from ..quantization.source import QuantizedSource
from . import file_sizes, running
from .runtimes import LLAMA_CPP, MLX, TRANSFORMERS, VLLM, Arguments, Runtime

_CACHE_TARGETS = {"kv_cache_quant_targets": "k_proj,v_proj"}
# The interpreter, the libraries without the files that they map, and the allocator's slack.
_COMMAND_BYTES = 730 * 10**6
# A replayed cache has this much room after its last token.
_SPARE_CACHE = 0.25
# Without calibration, a weight costs about as much as it does with so many tokens.
_TOKENS_OF_ROUNDING = 100
_TRELLIS_TIME = 2.5


class Offer(NamedTuple):
    label: str
    arguments: Arguments
    file: int  # all in bytes
    cache: int
    working: int
    config: ExtConfig
    selection: Selection

    @property
    def memory(self) -> int:
        return self.file + self.cache + self.working


class Cost(NamedTuple):
    """Of quantizing."""

    disk: int  # beside the source, at the peak
    memory: int
    seconds: float


def _with_its_dtypes(found: Examination) -> PreTrainedModel:
    model, stored = found.model, [header.dtype for header in found.files.headers.values()]
    usual = model.config.dtype or next(x for x in stored if x in (torch.bfloat16, torch.float16, torch.float32))
    for key, dtype in wanted_dtypes(model, usual).items():
        weight = model.get_parameter(key)
        weight.data = weight.data.to(dtype)
    return model


class Planner:
    def __init__(self, found: Examination, stored: dict[str, object] | None, runtime: Runtime, context: int) -> None:
        """`stored` is the source's `quantization_config`, if it has one."""
        self.model, self.runtime, self.context = _with_its_dtypes(found), runtime, context
        self._layout = file_sizes.gguf_layout(self.model) if runtime is LLAMA_CPP else None
        if runtime is MLX:
            MlxExporter(self.model, Path(), False)  # which raises for a model that it cannot write
        transforms = [*found.locator.renamings, *found.locator.converters]
        self._names = StoredNames([transform for transform in transforms if transform.was_used()])
        self._carried = found.inventory.carried(stored)
        self._sizes = Sizes(self.model, self._names, self._carried)
        schemes = {entry.key: entry.scheme for entry in found.entries}
        self._source = QuantizedSource(str(stored["quant_method"]), schemes, False) if stored else None
        self.refusals: dict[str, str] = {}  # of the settings that were left out, by their labels

    def _for_this_model(self, arguments: Arguments) -> Arguments:
        """Without those for parts that it lacks."""
        tables = token_tables(self.model)
        is_tied = bool(tables) and not can_stand_alone(self.model, tables[0])
        has_head = output_head(self.model) is not None and not (is_tied and self.runtime is VLLM)
        lacks = {"embedding_bits": not tables, "lm_head_bits": not has_head}
        return {name: value for name, value in arguments.items() if not lacks.get(name)}

    def _select(self, arguments: Arguments) -> tuple[ExtConfig, Selection]:
        given = dict(arguments)
        kind = GgufConfig if self.runtime is LLAMA_CPP else METHODS[given.pop("method", "hqq")]
        config = kind(**given)
        config.layout = self._layout
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the command gives them
            selection, _ = select_within(self.model, config, self._names, self._source, self._carried)
        if self._source is not None:
            self._source.check(config, selection)
        if self.runtime is VLLM:
            stored = {"quant_method": CompressedCodec.name, OUR_KEY: {"stored_once": selection.is_stored_once}}
            if not (verdict := compatibility.vllm(self.model, stored, selection.layers, selection.schemes)).opens:
                raise ValueError(f"vLLM would not open it: {verdict.note}")
        return config, selection

    def _file_bytes(self, config: ExtConfig, selection: Selection) -> int:
        if isinstance(config, GgufConfig) and self._layout:
            return self._layout.nbytes(config.tensor_types(selection.schemes))
        return file_sizes.mlx_bytes(self.model, selection) if self.runtime is MLX else self._sizes.total(selection)

    def _beside_weights(self, is_fp8: bool) -> tuple[int, int]:
        """The cache, and the working memory."""
        runtime, itemsize = self.runtime, self.model.dtype.itemsize
        each = 1 if is_fp8 else 2 if runtime is LLAMA_CPP else itemsize
        cache = each * running.cached_values(self.model, self.context)
        activations = running.activation_values(self.model, min(self.context, runtime.batch_tokens or self.context))
        spare = int(_SPARE_CACHE * cache) if runtime is TRANSFORMERS else 0
        return cache, runtime.base_bytes + spare + activations * (runtime.activation_bytes or itemsize)

    def _offer(self, label: str, arguments: Arguments) -> Offer | None:
        try:
            config, selection = self._select(arguments)
        except ValueError as error:
            self.refusals[label] = str(error)
            return None
        return Offer(
            label, arguments, self._file_bytes(config, selection), *self._beside_weights(False), config, selection
        )

    def _with_fp8_cache(self, offer: Offer) -> Offer | None:
        try:
            attention_modules(self.model)
        except ValueError:
            return None
        cache, working = self._beside_weights(True)
        label, arguments = f"{offer.label}, FP8 cache", offer.arguments | _CACHE_TARGETS
        return offer._replace(label=label, arguments=arguments, cache=cache, working=working)

    def _filling(self, room: int, offers: list[Offer]) -> Offer | None:
        """Where the limit falls between two settings, `max_size` uses all of it."""
        if self.runtime not in (TRANSFORMERS, VLLM) or not min(x.file for x in offers) < room < max(
            x.file for x in offers
        ):
            return None
        # Below 4 bits, a trellis loses far less than integers do.
        integers = [offer.file for offer in offers if "method" not in offer.arguments]
        method = (
            {"method": "trellis"} if self.runtime is TRANSFORMERS and room < min(integers, default=room + 1) else {}
        )
        label = f"{'trellis, ' if method else ''}mixed widths"
        return self._offer(label, method | {"max_size": f"{room // 10**6}MB" if room > 10**8 else str(room)})

    def offers(self, memory: int) -> list[Offer]:
        """The largest first."""
        settings: dict[str, tuple[str, Arguments]] = {}
        for label, arguments in self.runtime.offers.items():
            settings.setdefault(repr(own := self._for_this_model(arguments)), (label, own))
        offers = [offer for label, arguments in settings.values() if (offer := self._offer(label, arguments))]
        if not offers:
            raise ValueError(f"No setting suits this model. {next(iter(self.refusals.values()))}")
        more = [self._filling(memory - sum(self._beside_weights(False)), offers)]
        for offer in (offer for offer in offers if offer.memory > memory and self.runtime.takes_fp8_cache):
            if (smaller := self._with_fp8_cache(offer)) and smaller.memory <= memory:
                more.append(smaller)
        return sorted([*offers, *filter(None, more)], key=lambda offer: -offer.file)

    def cost(self, offer: Offer, device: torch.device) -> Cost:
        config, selection, layers = offer.config, offer.selection, offer.selection.chosen()
        calibrates, effort = config.calibrates and takes_tokens(self.model), effort_of(config, layers)
        effort = effort if device.type == "cpu" else effort.on_accelerator()
        plan = MemoryPlan(self.model, selection, layers, calibrates, effort if calibrates else None)
        # Finished layers wait in files, and are written once more in the output's layout. Float experts are joined.
        joined = [self.model.get_parameter(x.key).nbytes for x in layers if x.is_experts and not self._source]
        disk = offer.file + 2 * sum(plan.packed.values()) + (sum(joined) if calibrates else 0)
        tokens = (effort.builtin_tokens or 0) if calibrates else _TOKENS_OF_ROUNDING
        seconds = estimated_seconds(dict.fromkeys(layers, device), tokens, effort)
        is_trellis = any(scheme.is_trellis for scheme in selection.schemes.values())
        return Cost(disk, _COMMAND_BYTES + plan.needed(device), seconds * (_TRELLIS_TIME if is_trellis else 1))
