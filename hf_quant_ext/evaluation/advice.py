"""Flags of the quantize command that would improve a result. Each is tried on the empty model before it is offered."""

import json
import shlex
import statistics
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from hf_quant_kernels.trellis import TILE

from ..checkpoints.card import compatibility
from ..config import METHODS, ExtConfig, TrellisExtConfig
from ..data.samples import can_write, takes_tokens
from ..data.sources import BUILTIN
from ..formats import OUR_KEY
from ..model.embeddings import can_stand_alone, token_tables
from ..model.naming import StoredNames
from ..model.report import summarize
from ..model.selection import Selection
from ..model.structure import ROUTER, find_layers, fused_sets, kept_parts, output_head
from ..quantization.selection import select

# A layer whose own error is this many times the usual one is worth more bits.
_PEAK, _MOST_PEAKS = 2, 4
# A float table that is this share of the model is worth packing.
_LARGE_SHARE = 0.2


class Advice(NamedTuple):
    arguments: dict[str, Any]  # of the config
    effect: str

    @property
    def flags(self) -> str:
        spelled = {name: json.dumps(v) if isinstance(v, dict) else str(v) for name, v in self.arguments.items()}
        words = [part for name, value in spelled.items() for part in (f"--{name.replace('_', '-')}", value)]
        return shlex.join(word for word in words if word != str(True))  # a switch takes no value


class Adviser:
    def __init__(self, model: PreTrainedModel, empty: PreTrainedModel) -> None:
        """`model` was quantized by us. `empty` is its float twin, which needs no weights."""
        self.model, self.empty, quantizer = model, empty, model.hf_quantizer
        self.config: ExtConfig = quantizer.quantization_config
        self.facts, self.settings = quantizer.facts, self.config.section()["settings"]

    def _selection(self, changes: dict[str, Any]) -> Selection | None:
        """None if the command would refuse these changes."""
        known = {name: value for name, value in changes.items() if name != "calibration_data" or value == BUILTIN}
        method = METHODS[known.pop("method", self.config.method)]
        settings = {name: value for name, value in self.settings.items() if name in method.arguments()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return select(self.empty, method(**settings | known), StoredNames([]))
            except (ValueError, TypeError, ImportError):
                return None

    def _is_served(self, selection: Selection) -> bool:
        assert self.config.stored is not None
        stored = self.config.stored | {OUR_KEY: {"stored_once": selection.is_stored_once}}
        return compatibility.vllm(self.empty, stored, selection.layers, selection.schemes).opens

    def _tried(self, ideas: Iterable[Advice]) -> Iterator[tuple[Advice, bool]]:
        """Those that the command accepts, each with whether vLLM would then refuse what it takes today."""
        today = self._selection({})
        source = self.facts.get("source")
        for advice in ideas:
            if source and "nbits" in advice.flags and "method" not in advice.arguments:
                continue  # it may have no more bits to give
            if today is not None and (found := self._selection(advice.arguments)) is not None:
                yield advice, self._is_served(today) and not self._is_served(found)

    def to_lose_less(self, layer_errors: dict[str, float] | None = None) -> list[Advice]:
        ideas = [*self._more_care(), *self._peaks(layer_errors or {}), *self._more_bits()]
        portable = [advice for advice, breaks_serving in self._tried(ideas) if not breaks_serving]
        rotated = [advice for advice, _ in self._tried(self._rotations())]
        # Below 4 bits, nothing else gains nearly as much at the same size.
        return [*rotated, *portable] if self.settings.get("nbits", 8) < 4 else [*portable, *rotated]

    def _rotations(self) -> Iterator[Advice]:
        """These cost readers, and say so."""
        if (today := self._selection({})) is None or self.settings.get("axis") == 0:
            return
        layers, own = today.chosen(), self.config.arguments()
        tiled = sum(x.numel for x in layers if x.shape[-1] % TILE == x.shape[-2] % TILE == 0)
        if tiled < sum(layer.numel for layer in layers) / 2:
            return
        # A flag that the trellis does not take would stand in the way.
        usual, others = type(self.config)(), set(own) - set(TrellisExtConfig.arguments())
        is_usual = (
            "nbits" in own
            and not self.config.max_size
            and others
            and all(self.settings[name] == getattr(usual, name) for name in others)
        )
        if is_usual and "calibration" in self.facts:
            effect = "about halves the loss in a smaller file, but is slower, and needs hf-quant-ext to run"
            yield Advice({"method": TrellisExtConfig.method, "nbits": self.settings["nbits"]}, effect)
        if self.settings.get("rotate") is False:
            yield Advice({"rotate": True}, "loses less at the same size, but fewer readers open it")

    def _more_care(self) -> Iterator[Advice]:
        recipe, data = self.config.recipe(), self.facts.get("calibration", {}).get("data")
        if self.settings.get("axis") == 0 or self.settings.get("solver") == "reference":
            if not self.config.overrides:
                yield Advice({"axis": 1, "solver": "auto"}, "lets it calibrate")
        elif "calibration" not in self.facts and not takes_tokens(self.empty):
            yield Advice({"calibration_data": "FOLDER"}, "calibrates on pictures or sounds of your own")
        elif "uncalibrated" in self.facts:
            return  # the summary says what stood in the way
        elif not recipe.gains_from_text and not self.config.calibrates and data is None:
            if recipe.scaling is not None:
                yield Advice({"calibration_data": BUILTIN}, "tames large activations, with no data of yours")
        elif self.config.effort == "fast":
            yield Advice({"effort": "balanced"}, "about halves the loss, in several times the time")
        elif recipe.row_solver is not None:
            if self.config.effort == "balanced" and can_write(self.empty):
                yield Advice({"effort": "best"}, "loses about a third less, in up to 20 times the time")
            if data != "given" and takes_tokens(self.empty):
                yield Advice({"calibration_data": "FILE"}, "fits it to text of your own")

    def _more_bits(self) -> Iterator[Advice]:
        bits, group = self.settings.get("nbits"), self.settings.get("group_size", 32)
        if self.settings.get("target_bits") or self.config.max_size:
            return
        # Servers' fastest kernels take 4 and 8 bits, in groups of 32 or more.
        if bits is not None and bits < 4:
            yield Advice({"nbits": 4}, "loses several times less")
        elif bits != 8 and (group is None or (group > 32 and group % 32 == 0)):
            yield Advice({"group_size": 32}, "loses a little less, for a little more size")
        if bits is not None and 4 <= bits < 8:
            yield Advice({"nbits": 8}, "loses next to nothing, at up to twice the size")
        if self.settings.get("activation_scheme") == "static" and self.config.recipe().scaling is not None:
            yield Advice({"activation_scheme": "dynamic"}, "finds a scale for each token")
        if self.settings.get("weight_granularity") == "tensor":
            yield Advice({"weight_granularity": "channel"}, "gives each row of weights a scale of its own")

    def _peaks(self, errors: dict[str, float]) -> Iterator[Advice]:
        if not errors or (today := self._selection({})) is None:
            return
        limit = _PEAK * statistics.median(errors.values())
        peaks = sorted((name for name in errors if errors[name] > limit), key=errors.__getitem__)[-_MOST_PEAKS:]
        # Servers run some layers as one, so those change together.
        sets = [[layer.name for layer in same if layer.name in today.schemes] for same in fused_sets(today.layers)]
        names = [name for same in sets if set(same) & set(peaks) for name in same]
        names = [name for name in names if today.schemes[name].bits < 8]
        if names and "nbits" in self.config.per_layer:
            # Later patterns win.
            kept = {pattern: given for pattern, given in self.config.overrides.items() if pattern not in names}
            wider = {name: {**self.config.overrides.get(name, {}), "nbits": 8} for name in names}
            yield Advice({"overrides": kept | wider}, "widens the worst layers")

    def _left_in_floats(self) -> Iterator[tuple[dict[str, Any], int, str]]:
        """Each part's arguments, its number of weights, and its name."""
        config, tables, head = self.config, token_tables(self.empty), output_head(self.empty)
        in_head = 0 if head is None else head.get_parameter("weight").numel()
        if tables and not can_stand_alone(self.empty, tables[0]):
            del tables[0]
            if head is not None and not self.facts.get("stored_once"):
                both = dict.fromkeys(("lm_head_bits", "embedding_bits"), config.lm_head_bits or 8)
                yield both, in_head + sum(x.numel for x in tables), "tied head and embeddings"
        elif head is not None and config.lm_head_bits is None:
            yield {"lm_head_bits": 8}, in_head, "output head"
        if tables and config.embedding_bits is None:
            yield {"embedding_bits": 8}, sum(x.numel for x in tables), "embeddings"
        floats = [x for x in find_layers(self.model) if x.slot.holder is None]
        for name, reason in kept_parts(self.empty).items():
            if reason != ROUTER and name not in config.overrides:
                count = sum(x.numel for x in floats if x.name.startswith(f"{name}."))
                yield {"overrides": config.overrides | {name: {}}}, count, reason

    def to_shrink(self) -> list[Advice]:
        if self.config.max_size is not None:
            return []
        total = summarize(self.model).total_bytes
        large = [
            Advice(arguments, f"packs the {part}: {min(share, 1):.0%} of the size")
            for arguments, count, part in self._left_in_floats()
            if (share := count * self.model.dtype.itemsize / total) > _LARGE_SHARE
        ]
        found = []
        for advice, breaks_serving in self._tried(large):
            lost = {"stock transformers": "embedding_bits" in advice.arguments, "vLLM": breaks_serving}
            if readers := " and ".join(reader for reader, is_lost in lost.items() if is_lost):
                advice = advice._replace(effect=f"{advice.effect}, but {readers} may then refuse it")
            found.append(advice)
        return found
