"""Decides which layers get which scheme, and says why for those that get none."""

import math
from typing import Any

from torch import nn

from hf_quant_kernels import Scheme

from ..config import patterns
from ..config.base import ONLY_EXPERTS, ExtConfig
from ..model.embeddings import can_stand_alone, token_tables
from ..model.naming import StoredNames, spellings
from ..model.selection import Selection
from ..model.structure import (
    HEAD,
    Layer,
    ancestors,
    default_skips,
    find_layers,
    fused_sets,
    kept_parts,
    unsupported_reasons,
)
from ..utils.messages import family, format_names, suggestion, warn

ASKED = "modules_to_not_convert"
_USUAL_GROUPS = (256, 128, 64, 32, 16, 8)
_MOST_LEFT_OUT = 0.1
_MOST_SUGGESTIONS = 5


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
            if patterns.segments(pattern) in runs:
                hint = " embedding_bits quantizes embeddings." if "embed" in pattern.lower() else ""
                warn(
                    f"{pattern!r} in {argument} has no effect: it is not a linear layer or experts, and holds none."
                    + hint
                )
                continue
            alike = {run for run in runs if run.count(".") == pattern.count(".")} | classes
            nearest = suggestion(pattern.removeprefix("re:"), alike, 0.3)
            warn(f"{pattern!r} in {argument} matches no layer of this model.{nearest}")
        if rest := idle[_MOST_SUGGESTIONS:]:
            warn(f"{len(rest)} more patterns in {argument} match no layer of this model: {format_names(rest)}.")


def select(model: nn.Module, config: ExtConfig, names: StoredNames) -> Selection:
    linear = find_layers(model)
    tables = [table for table in token_tables(model) if can_stand_alone(model, table)] if config.packs_tables else []
    selection = Selection([*tables, *linear], embeddings=tables)
    impossible, defaults = unsupported_reasons(model, linear), default_skips(model, linear)
    matcher = _Matcher(model, names, selection.layers)
    picked = {pattern: matcher.picked(pattern) for pattern in (*config.modules_to_not_convert, *config.overrides)}
    for argument, given in ((ASKED, config.modules_to_not_convert), ("overrides", config.overrides)):
        matcher.warn_of_idle([pattern for pattern in given if not picked[pattern]], argument)
    skipped = {layer for pattern in config.modules_to_not_convert for layer in picked[pattern]}
    overridden: dict[Layer, dict[str, Any]] = {}
    opted = {name for name, reason in defaults.items() if reason == HEAD and config.packs_tables}
    for pattern, settings in config.overrides.items():
        for layer in picked[pattern]:
            overridden.setdefault(layer, {}).update(settings)
        # An override opts a skipped part in only if it is about skipped parts: `q_proj` leaves a vision tower alone.
        if all(layer.name in defaults for layer in picked[pattern]):
            opted |= {layer.name for layer in picked[pattern]}
    for layer in selection.layers:
        reason = defaults.get(layer.name, "")
        changes = overridden.get(layer, {})
        by_bits = reason == HEAD and config.lm_head_bits is not None
        if layer in skipped:
            if by_bits:
                raise ValueError(f"lm_head_bits asks to quantize {layer.name}, and {ASKED} to keep it")
            selection.skip(layer, ASKED)
        elif config.only_overrides and not changes:
            selection.skip(layer, ASKED)
        elif reason and not by_bits and layer.name not in opted:
            selection.skip(layer, reason)
        elif layer.name in impossible:
            selection.skip(layer, impossible[layer.name])
        else:
            selection.changes[layer.name] = changes
            selection.schemes[layer.name] = (
                config.head_scheme() if by_bits else config.scheme(changes, layer.is_experts)
            )
            selection.head = layer if reason == HEAD else selection.head
    if config.lm_head_bits and selection.head is None:
        raise ValueError(f"lm_head_bits is set, but {type(model).__name__} has no output head that can be quantized")
    _pair_experts(selection)
    config.fit(selection)
    _fit_groups(config, selection)
    if config.embedding_bits:
        _add_embeddings(model, config, names, selection)
    if not selection.schemes:
        why = "; ".join(f"{reason}: {format_names(names)}" for reason, names in selection.skips_by_reason().items())
        raise ValueError(f"Nothing would be quantized in {type(model).__name__} ({why or 'it has no linear layer'}).")
    _warn_of_weak_choices(config, selection)
    _warn_of_coverage(model, selection, defaults)
    return selection


def _add_embeddings(model: nn.Module, config: ExtConfig, names: StoredNames, selection: Selection) -> None:
    kind, scheme, tables = type(model).__name__, config.embedding_scheme(), token_tables(model)
    if not tables:
        raise ValueError(f"embedding_bits is set, but {kind} has no table of token embeddings that can be quantized")
    if not can_stand_alone(model, tables[0]):
        del tables[0]
        selection.is_stored_once = selection.head is not None
        if not tables and config.lm_head_bits != config.embedding_bits:
            raise ValueError(
                f"{kind} ties its embedding to its output head, so they have one width. "
                f"With lm_head_bits={config.embedding_bits} too, both are quantized, and stored once."
            )
    kept = [x for x in tables if any(map(_Matcher(model, names, [x]).picked, config.modules_to_not_convert))]
    if kept and kept == tables:
        raise ValueError(f"embedding_bits asks to quantize {kept[0].name}, and {ASKED} to keep it")
    for layer in (layer for layer in tables if layer not in kept):
        if scheme.group_size and layer.shape[1] % scheme.group_size:
            raise ValueError(
                f"embedding_bits=4 needs a width that {scheme.group_size} divides, and {layer.name} has "
                f"{layer.shape[1]}. Use embedding_bits=8."
            )
        selection.layers.insert(len(selection.embeddings), layer)
        selection.embeddings.append(layer)
        selection.schemes[layer.name], selection.changes[layer.name] = scheme, {}


def _pair_experts(selection: Selection) -> None:
    """A module of experts runs on our kernels or on its own code, not half on each."""
    for pair in fused_sets([layer for layer in selection.layers if layer.is_experts]):
        kept = [layer for layer in pair if layer.name not in selection.schemes]
        if len(kept) == 1:
            other = next(layer for layer in pair if layer is not kept[0])
            selection.skip(other, selection.reasons[kept[0].name])
            if selection.reasons[other.name] == ASKED:
                warn(f"Experts are quantized whole or not at all, so {family(other.name)} is kept with its sibling.")


def _grouped_length(layer: Layer, scheme: Scheme) -> int:
    return layer.shape[-1] if scheme.axis == 1 else layer.shape[-2]


def _fit_groups(config: ExtConfig, selection: Selection) -> None:
    for pair in fused_sets([layer for layer in selection.chosen() if layer.is_experts]):
        # Servers give both projections one group size, so a narrow one sets it for the other too.
        for layer in pair:
            scheme = selection.schemes[layer.name]
            narrowest = min(_grouped_length(other, scheme) for other in pair)
            fits = _grouped_length(layer, scheme) % narrowest == 0
            if scheme.is_integer and config.has_free_groups and (scheme.group_size or 0) > narrowest and fits:
                selection.schemes[layer.name] = scheme._replace(group_size=narrowest)
    misfits: dict[int, list[tuple[Layer, int]]] = {}
    unfit = []
    for layer in selection.chosen():
        scheme = selection.schemes[layer.name]
        length = _grouped_length(layer, scheme)
        if scheme.group_size is None or scheme.has_short_groups:
            continue
        if not scheme.is_integer or not config.has_free_groups:
            if length % scheme.group_size:
                unfit.append(layer.name)
                selection.skip(layer, f"its format's groups of {scheme.group_size} do not divide its width of {length}")
            continue
        if scheme.group_size > length:
            selection.schemes[layer.name] = scheme._replace(group_size=None)
        elif length % scheme.group_size:
            misfits.setdefault(scheme.group_size, []).append((layer, length))
            selection.skip(layer, f"group size {scheme.group_size} does not divide its width of {length}")
    if unfit:
        warn(f"The format's groups do not divide the width of {format_names(unfit)}, which stay in floating point.")
    for size, found in misfits.items():
        widths = sorted({length for _, length in found})
        common = math.gcd(*widths)
        fitting = [str(group) for group in _USUAL_GROUPS if common % group == 0]
        fitting = fitting or [str(group) for group in range(min(common, size), 1, -1) if common % group == 0][:3]
        names = format_names(layer.name for layer, _ in found)
        message = (
            f"Group size {size} does not divide the width ({', '.join(map(str, widths))}) of {names}. "
            f"Sizes that fit: {', '.join([*fitting, '-1 (one group a row)'])}."
        )
        if not selection.schemes:
            raise ValueError(f"Nothing would be quantized. {message}")
        warn(f"{message} These layers stay in floating point; set group_size, for all layers or in overrides.")
    _pair_experts(selection)


def _warn_of_coverage(model: nn.Module, selection: Selection, defaults: dict[str, str]) -> None:
    """Embeddings, norms and the documented default skips are expected. Anything else that is large is not."""
    by_key = {layer.key: layer for layer in selection.layers}
    skipped_parts = tuple(f"{name}." for name in kept_parts(model))
    total, left = 0, {}
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            key = f"{name}.{attribute}".lstrip(".")
            total += parameter.numel()
            layer = by_key.get(key)
            if layer is not None:
                expected = (
                    layer.name in selection.schemes
                    or layer.name in defaults
                    or selection.reasons[layer.name] in (ASKED, ONLY_EXPERTS)
                )
            else:
                expected = isinstance(module, nn.Embedding) or parameter.dim() < 2 or key.startswith(skipped_parts)
            if not expected:
                left[key.removesuffix(".weight")] = parameter.numel()
    if sum(left.values()) > _MOST_LEFT_OUT * total:
        names = format_names(sorted(left, key=left.__getitem__, reverse=True))
        warn(
            f"{sum(left.values()) / total:.0%} of this model's weights stay in floating point because they cannot be "
            f"quantized as they are: {names}. See summary(model)."
        )


def _warn_of_weak_choices(config: ExtConfig, selection: Selection) -> None:
    schemes = set(selection.schemes.values())
    if any(scheme.bits == 1 and scheme.zero_point == "int" for scheme in schemes):
        warn('At 1 bit an integer zero makes one of the two levels 0. zero_point="float" loses much less.')
    is_coarse = any(scheme.bits <= 2 and not scheme.is_trellis for scheme in schemes)
    if is_coarse and not config.needs_data and config.has_free_groups:  # GGUF has no trellis to offer
        warn("Most models lose their ability at 2 bits or fewer. TrellisExtConfig loses far less. Measure the result.")
