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
from ..model.embeddings import can_stand_alone, input_embedding
from ..model.naming import StoredNames
from ..model.report import summarize
from ..model.selection import Selection
from ..model.structure import fused_sets, output_head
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
        return compatibility.vllm(self.empty, self.config.stored, selection.layers, selection.schemes).opens

    def _tried(self, ideas: Iterable[Advice]) -> Iterator[tuple[Advice, bool]]:
        """Those that the command accepts, each with whether vLLM would then refuse what it takes today."""
        today = self._selection({})
        for advice in ideas:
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
        is_usual = "nbits" in own and others and all(self.settings[name] == getattr(usual, name) for name in others)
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
        if self.settings.get("target_bits") is not None:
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

    def to_shrink(self) -> list[Advice]:
        total, table, head = summarize(self.model).total_bytes, input_embedding(self.empty), output_head(self.empty)
        is_tied = table is not None and not can_stand_alone(self.empty, table)
        ideas = []
        if self.config.lm_head_bits is None and head is not None:
            # Other readers need a tied embedding in floating point, so the file then holds both.
            what = "memory, in a larger file" if is_tied else "size"
            ideas.append(("lm_head_bits", head.get_parameter("weight").numel(), "output head", what))
        if self.config.embedding_bits is None and table is not None and not is_tied:
            ideas.append(("embedding_bits", table.numel, "embedding", "size"))
        large = [
            Advice({name: 8}, f"packs the {part}, which is {share:.0%} of the {what}")
            for name, count, part, what in ideas
            if (share := count * self.model.dtype.itemsize / total) > _LARGE_SHARE
        ]
        return [
            advice._replace(effect=f"{advice.effect}, but vLLM may then refuse it") if breaks_serving else advice
            for advice, breaks_serving in self._tried(large)
        ]
