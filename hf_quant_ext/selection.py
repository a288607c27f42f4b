"""Decides which layers get which scheme, and says why for those that get none."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_quant_kernels import Scheme

from . import patterns
from .checkpoints import readers
from .configs import AwqExtConfig, ExtConfig
from .messages import family, listed, suggestion, warn
from .naming import StoredNames, spellings
from .structure import HEAD, Layer, ancestors, default_skips, find_layers, fused_sets, kept_parts, obstacles

ASKED = "modules_to_not_convert"
_USUAL_GROUPS = (256, 128, 64, 32, 16, 8)
_MOST_LEFT_OUT = 0.1
_MOST_SUGGESTIONS = 5


@dataclass
class Plan:
    layers: list[Layer]
    schemes: dict[str, Scheme] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)  # each layer's overrides
    head: Layer | None = None  # if it is to be quantized

    def chosen(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.name in self.schemes]

    def skip(self, layer: Layer, reason: str) -> None:
        self.schemes.pop(layer.name, None)
        self.reasons[layer.name] = reason


class _Matcher:
    """Finds the layers that a pattern picks. Names are looked up, since a tool may list every layer of a model."""

    def __init__(self, model: nn.Module, names: StoredNames, layers: list[Layer]) -> None:
        self.model, self.names = model, names
        self._known = {
            layer: (spellings(layer, names), [type(module).__name__ for _, module in ancestors(model, layer.name)])
            for layer in layers
        }
        self._by_name: dict[str, set[Layer]] = {}
        for layer, (spelled, classes) in self._known.items():
            for name in (*classes, *(run for spelling in spelled for run in patterns.runs(spelling))):
                self._by_name.setdefault(name, set()).add(layer)

    def picked(self, pattern: str) -> set[Layer]:
        if patterns.is_plain(pattern):
            return self._by_name.get(patterns.segments(pattern), set())
        return {layer for layer, known in self._known.items() if patterns.matches(pattern, *known)}

    def warn_of_idle(self, idle: list[str], argument: str) -> None:
        """`idle` are patterns that pick no layer."""
        keys = [key for key, _ in self.model.named_parameters(remove_duplicate=False)] if idle else []
        known = {name.removesuffix(".weight") for key in keys for name in (key, self.names.key(key))}
        classes = {type(module).__name__ for module in self.model.modules()}
        runs = {run for name in known for run in patterns.runs(name)} | classes
        if argument == ASKED:  # naming something that is never quantized, such as a norm or a router, is no mistake
            idle = [
                pattern
                for pattern in idle
                if patterns.segments(pattern) not in runs
                and (patterns.is_plain(pattern) or not patterns.matches(pattern, known, classes))
            ]
        for pattern in idle[:_MOST_SUGGESTIONS]:
            alike = {run for run in runs if run.count(".") == pattern.count(".")} | classes
            nearest = suggestion(pattern.removeprefix("re:"), alike, 0.3)
            warn(f"{pattern!r} in {argument} matches no layer of this model.{nearest}")
        if rest := idle[_MOST_SUGGESTIONS:]:
            warn(f"{len(rest)} more patterns in {argument} match no layer of this model: {listed(rest)}.")


def select(model: Any, config: ExtConfig, names: StoredNames) -> Plan:
    plan = Plan(find_layers(model))
    impossible, defaults = obstacles(model, plan.layers), default_skips(model, plan.layers)
    matcher = _Matcher(model, names, plan.layers)
    picked = {pattern: matcher.picked(pattern) for pattern in (*config.modules_to_not_convert, *config.overrides)}
    for argument, given in ((ASKED, config.modules_to_not_convert), ("overrides", config.overrides)):
        matcher.warn_of_idle([pattern for pattern in given if not picked[pattern]], argument)
    skipped = {layer for pattern in config.modules_to_not_convert for layer in picked[pattern]}
    overridden: dict[Layer, dict[str, Any]] = {}
    opted = set()
    for pattern, settings in config.overrides.items():
        for layer in picked[pattern]:
            overridden.setdefault(layer, {}).update(settings)
        # An override opts a skipped part in only if it is about skipped parts: `q_proj` leaves a vision tower alone.
        if all(layer.name in defaults for layer in picked[pattern]):
            opted |= {layer.name for layer in picked[pattern]}
    for layer in plan.layers:
        reason = defaults.get(layer.name, "")
        changes = overridden.get(layer, {})
        by_bits = reason == HEAD and config.lm_head_bits is not None
        if layer in skipped:
            if by_bits:
                raise ValueError(f"lm_head_bits asks to quantize {layer.name}, and {ASKED} to keep it")
            plan.skip(layer, ASKED)
        elif config.only_overrides and not changes:
            plan.skip(layer, ASKED)
        elif reason and not by_bits and layer.name not in opted:
            plan.skip(layer, reason)
        elif layer.name in impossible:
            plan.skip(layer, impossible[layer.name])
        else:
            plan.changes[layer.name] = changes
            plan.schemes[layer.name] = config.head_scheme() if by_bits else config.scheme(changes, layer.is_experts)
            plan.head = layer if reason == HEAD else plan.head
    if config.lm_head_bits and plan.head is None:
        raise ValueError(f"lm_head_bits is set, but {type(model).__name__} has no output head that can be quantized")
    _pair_experts(plan)
    if isinstance(config, AwqExtConfig):
        _fit_awq(plan, config)
    _fit_groups(plan)
    if plan.head is not None and plan.head.name not in plan.schemes:
        plan.head = None
    if not plan.schemes:
        why = "; ".join(f"{reason}: {listed(names)}" for reason, names in by_reason(plan.reasons).items())
        raise ValueError(f"Nothing would be quantized in {type(model).__name__} ({why or 'it has no linear layer'}).")
    _warn_of_serving(plan)
    _warn_of_weak_choices(config, plan)
    _warn_of_coverage(model, plan, defaults)
    return plan


def by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        grouped.setdefault(reason, []).append(name)
    return grouped


def _expert_pairs(plan: Plan) -> list[list[Layer]]:
    return fused_sets([layer for layer in plan.layers if layer.is_experts])


def _pair_experts(plan: Plan) -> None:
    """A module of experts runs on our kernels or on its own code, not half on each."""
    for pair in _expert_pairs(plan):
        kept = [layer for layer in pair if layer.name not in plan.schemes]
        if len(kept) == 1:
            other = next(layer for layer in pair if layer is not kept[0])
            plan.skip(other, plan.reasons[kept[0].name])
            if plan.reasons[other.name] == ASKED:
                warn(f"Experts are quantized whole or not at all, so {family(other.name)} is kept with its sibling.")


def _grouped_length(layer: Layer, scheme: Scheme) -> int:
    return layer.shape[-1] if scheme.axis == 1 else layer.shape[-2]


def _fit_awq(plan: Plan, config: AwqExtConfig) -> None:
    """The format has one group size for the whole model, and packs eight rows into a word."""
    odd = [layer for layer in plan.chosen() if layer.shape[-2] % (16 if layer.is_experts else 8)]
    if odd:
        warn(f"The awq format needs output widths that 8 divides. These stay in floating point: {_names(odd)}.")
    for layer in odd:
        plan.skip(layer, "8 does not divide its output width")
    if config.version != "gemm":
        warn(f"version={config.version!r} writes the GEMM layout, which servers repack for their own kernels.")
    layers = [layer for layer in plan.chosen() if plan.schemes[layer.name].bits == 4]
    if config.group_size != 128:
        return
    covered = {size: sum(layer.numel for layer in layers if layer.shape[-1] % size == 0) for size in (128, 64, 32)}
    size = max(covered, key=lambda size: (covered[size], size))
    if size != 128:
        warn(f"A group size of 128 does not divide this model's layers, so it steps down to {size}.")
        config.group_size = size
        for layer in layers:
            plan.schemes[layer.name] = plan.schemes[layer.name]._replace(group_size=size)


def _names(layers: list[Layer]) -> str:
    return listed(layer.name for layer in layers)


def _fit_groups(plan: Plan) -> None:
    for pair in _expert_pairs(plan):
        # Servers give both projections one group size, so a narrow one sets it for the other too.
        for layer in pair if pair[0].name in plan.schemes else ():
            scheme = plan.schemes[layer.name]
            narrowest = min(_grouped_length(other, scheme) for other in pair)
            fits = _grouped_length(layer, scheme) % narrowest == 0
            if scheme.number == "int" and (scheme.group_size or 0) > narrowest and fits:
                plan.schemes[layer.name] = scheme._replace(group_size=narrowest)
    misfits: dict[int, list[tuple[Layer, int]]] = {}
    for layer in plan.chosen():
        scheme = plan.schemes[layer.name]
        length = _grouped_length(layer, scheme)
        if scheme.group_size is None or scheme.number == "fp8":
            continue
        if scheme.group_size > length:
            plan.schemes[layer.name] = scheme._replace(group_size=None)
        elif length % scheme.group_size:
            misfits.setdefault(scheme.group_size, []).append((layer, length))
            plan.skip(layer, f"group size {scheme.group_size} does not divide its width of {length}")
    for size, found in misfits.items():
        widths = sorted({length for _, length in found})
        common = math.gcd(*widths)
        fitting = [str(group) for group in _USUAL_GROUPS if common % group == 0]
        fitting = fitting or [str(group) for group in range(min(common, size), 1, -1) if common % group == 0][:3]
        message = (
            f"Group size {size} does not divide the width ({', '.join(map(str, widths))}) of "
            f"{_names([layer for layer, _ in found])}. Sizes that fit: {', '.join([*fitting, '-1 (one group a row)'])}."
        )
        if not plan.schemes:
            raise ValueError(f"Nothing would be quantized. {message}")
        warn(f"{message} These layers stay in floating point; set group_size, for all layers or in overrides.")
    _pair_experts(plan)


def _warn_of_serving(plan: Plan) -> None:
    if split := readers.split_sets(plan.layers, plan.schemes):
        example = "; ".join(f"{layer.name}: {plan.schemes.get(layer.name, 'floating point')}" for layer in split[0])
        warn(
            f"vLLM runs sibling layers as one and needs them to share a scheme, but {len(split)} sets differ, such as "
            f"{example}. transformers runs this model; stock vLLM will not serve it."
        )
    if misfit := readers.misfit(plan.layers, plan.schemes):
        warn(f"transformers runs this model, but vLLM will not serve it everywhere: {misfit}.")


def _warn_of_coverage(model: Any, plan: Plan, defaults: dict[str, str]) -> None:
    """Embeddings, norms and the documented default skips are expected. Anything else that is large is not."""
    by_key = {layer.key: layer for layer in plan.layers}
    skipped_parts = tuple(f"{name}." for name in kept_parts(model))
    total, left = 0, {}
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            key = f"{name}.{attribute}".lstrip(".")
            total += parameter.numel()
            layer = by_key.get(key)
            if layer is not None:
                expected = layer.name in plan.schemes or layer.name in defaults or plan.reasons[layer.name] == ASKED
            else:
                expected = isinstance(module, nn.Embedding) or parameter.dim() < 2 or key.startswith(skipped_parts)
            if not expected:
                left[key.removesuffix(".weight")] = parameter.numel()
    if sum(left.values()) > _MOST_LEFT_OUT * total:
        warn(
            f"{sum(left.values()) / total:.0%} of this model's weights stay in floating point because they cannot be "
            f"quantized as they are: {listed(sorted(left, key=left.__getitem__, reverse=True))}. See summary(model)."
        )


def _warn_of_weak_choices(config: ExtConfig, plan: Plan) -> None:
    schemes = set(plan.schemes.values())
    if any(scheme.bits == 1 and scheme.zero_point == "int" for scheme in schemes):
        warn('At 1 bit an integer zero makes one of the two levels 0. zero_point="float" loses much less.')
    if not config.needs_data and any(scheme.bits <= 2 for scheme in schemes):
        warn("Most models lose their ability at 2 bits or fewer. Pass calibration_data, and measure the result.")
    eight_bit = any(plan.schemes[layer.name].activations for layer in plan.chosen() if layer.is_experts)
    asked = getattr(config, "activation_scheme", None), getattr(config, "weight_granularity", None)
    if eight_bit and ("static" in asked or "tensor" in asked):
        warn("Experts get a weight scale a channel and dynamic activations, the form of them that vLLM runs.")
