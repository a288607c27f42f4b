"""A folder for mlx-lm. MLX's affine format has our bit stream, with a value of scale * code + bias."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy
import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels import QuantizedWeight, Scheme, dequantize
from hf_quant_kernels.packing import pack

from ..algorithms.solve import each_matrix, solve
from ..checkpoints.writing import floats
from ..formats import UnsupportedCheckpoint
from ..model.embeddings import tie_flags
from ..model.naming import EXPERT_PARTS, StoredNames, used_transforms
from ..model.structure import find_layers
from ..nn import float_weight
from ..utils import workspace
from ..utils.messages import cause, format_names
from .base import Exporter, Rounding, Weight, gate_and_up, is_tied, matrices
from .mlx_families import FAMILIES, settings_for, settings_for_other

_GROUPS, _BITS = (128, 64, 32), (2, 3, 4, 5, 6, 8)
# For the trial of a family that is not listed. Rounding to 16 bits moves logits by a few percent.
_TRIAL_TOKENS, _MOST_DISTANCE = 48, 0.1


class MlxExporter(Exporter):
    def __init__(self, empty: PreTrainedModel, source: Path, trust_remote_code: bool) -> None:
        kind, layers = empty.config.model_type, find_layers(empty)
        if (
            not empty.can_generate()
            or empty.config.is_encoder_decoder
            or empty.config.get_text_config() is not empty.config
        ):
            raise UnsupportedCheckpoint(f"We write MLX only for causal models of text, unlike {type(empty).__name__}")
        self._needs_trial = kind not in FAMILIES
        if not self._needs_trial:
            self._settings = settings_for(empty.config, is_tied(empty))
            return
        if any(layer.is_experts or layer.slot.transposed for layer in layers):
            raise UnsupportedCheckpoint(
                f"mlx-lm rearranges the weights of {kind} models, in a way that we do not write"
            )
        self._settings = settings_for_other(empty.config)
        if importlib.util.find_spec("mlx_lm") is None:
            raise ImportError(
                f"An export of a {kind} model is tried in mlx-lm before it is published: pip install mlx-lm"
            )
        name = importlib.import_module("mlx_lm.utils").MODEL_REMAPPING.get(kind, kind)
        if not name.isidentifier() or importlib.util.find_spec(f"mlx_lm.models.{name}") is None:
            raise UnsupportedCheckpoint(f"mlx-lm has no {kind} model")

    def write(self, model: PreTrainedModel, path: Path, name: str, requantize: bool) -> Rounding:
        weights, rounding = _weights(model), Rounding()
        packed = {key: weight for key, weight in weights.items() if isinstance(weight, QuantizedWeight)}
        if (unheld := [key for key, weight in packed.items() if _group_for(weight) is None]) and not requantize:
            raise UnsupportedCheckpoint(
                f"MLX cannot hold {format_names(unheld, 3)} ({packed[unheld[0]].scheme}): it needs integers in groups "
                "that 32 divides, with no rotation. Ask to requantize, which writes them at 8 bits."
            )
        tensors = {key: weight for key, weight in weights.items() if isinstance(weight, Tensor)}
        settings: dict[str, dict[str, Any]] = {}
        for key, weight in packed.items():
            module = key.removesuffix(".weight")
            parts, own = _encode(module, weight, model.dtype, rounding)
            parts = workspace.current().spill(f"mlx.{module}", parts)
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            settings |= {module: own} if own else {}
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_torch_state_dict(tensors, path, metadata={"format": "mlx"})
        (path / "config.json").write_text(json.dumps(_config(model, settings) | self._settings, indent=2), "utf-8")
        if self._needs_trial:
            _try_in_mlx(model, path)
        return rounding


@torch.no_grad()
def _try_in_mlx(model: PreTrainedModel, folder: Path) -> None:
    mx, utils = map(importlib.import_module, ("mlx.core", "mlx_lm.utils"))
    ids = torch.randint(model.config.vocab_size, (1, _TRIAL_TOKENS), generator=torch.Generator().manual_seed(0))
    failure = f"mlx-lm does not run this {model.config.model_type} model as transformers does"
    try:
        logits = utils.load_model(folder)[0](mx.array(ids.tolist()))
    except (ValueError, TypeError, KeyError) as error:
        raise UnsupportedCheckpoint(f"{failure} ({cause(error)})") from None
    found, expected = torch.tensor(numpy.array(logits.astype(mx.float32))), model(ids).logits.float()
    if not (distance := ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()) < _MOST_DISTANCE:
        raise UnsupportedCheckpoint(f"{failure}: its logits differ by {distance:.0%}")


def _weights(model: PreTrainedModel) -> dict[str, Weight]:
    """By mlx-lm's keys, which are the float checkpoint's but for stacked experts."""
    names, layers = StoredNames(used_transforms(model)), find_layers(model)
    experts = {layer.key for layer in layers if layer.is_experts}
    weights: dict[str, Weight] = dict(floats(model, leaving_out=experts))
    for layer in layers:
        holder, key = layer.slot.holder, names.key(layer.key)
        if layer.is_experts:
            weight: Weight = holder.packed.map(Tensor.detach) if holder else float_weight(layer.slot)
            parent, parts = names.modules(layer)[0].rsplit(".", 3)[0], EXPERT_PARTS[layer.slot.attribute]
            for part, half in zip(parts, gate_and_up(weight) if parts[1:] else [weight], strict=True):
                key = f"{parent}.switch_mlp.{part}.weight"
                is_copy = parts[1:] and isinstance(half, QuantizedWeight)
                weights[key] = half.replace(**workspace.current().spill(key, half.tensors())) if is_copy else half  # type: ignore[union-attr]
        elif holder is not None:
            weights[key] = holder.packed.map(Tensor.detach)
    if is_tied(model):  # it keeps the one weight, packed or not, in the embedding
        modules = {module: names.key(f"{name}.weight") for name, module in model.named_modules()}
        if (head := weights.pop(modules[model.get_output_embeddings()], None)) is not None:
            weights[modules[model.get_input_embeddings()]] = head
    return {key: weight for key, weight in weights.items() if not key.endswith((".k_scale", ".v_scale"))}


def _group_for(weight: QuantizedWeight) -> int | None:
    scheme = weight.scheme
    if not scheme.is_integer or scheme.axis == 0 or scheme.transforms_inputs:
        return None
    return next((size for size in _GROUPS if (scheme.group_size or weight.in_features) % size == 0), None)


def _encode(
    name: str, weight: QuantizedWeight, dtype: torch.dtype, rounding: Rounding
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Its tensors, and its settings unless it has to be expanded."""
    source = weight
    if _group_for(weight) is None and weight.in_features % _GROUPS[-1]:
        dense = dequantize(weight, torch.float32)
        rounding.add(name, dense, dense.to(dtype).float())
        return {"weight": dense.to(dtype)}, None
    if (group := _group_for(weight)) is None:
        group = _GROUPS[-1]
        weight = each_matrix(solve, dequantize(weight, torch.float32), Scheme(8, group, 1, "none"), dtype)
    repeats, bits = (
        weight.in_features // group // weight.scales.shape[-1],
        next(x for x in _BITS if x >= weight.scheme.bits),
    )
    scales, zeros = (part.float().repeat_interleave(repeats, -1) for part in (weight.scales, weight.plain_zeros()))
    scales, biases = scales.to(dtype), (-zeros * scales).to(dtype)
    grids = zip(*(part.view(-1, *part.shape[-2:], 1).float() for part in (scales, biases)), strict=True)
    for before, matrix, (scale, bias) in zip(matrices(source), matrices(weight), grids, strict=True):
        after = (matrix.plain_codes().unflatten(-1, (-1, group)).double() * scale + bias).flatten(-2)
        rounding.add(name, dequantize(before, torch.float32), after.float())
    codes = weight.codes if bits == weight.scheme.bits else pack(weight.plain_codes(), bits)
    parts = {"weight": codes.view(torch.uint32), "scales": scales, "biases": biases}
    return parts, {"group_size": group, "bits": bits, "mode": "affine"}


def _config(model: PreTrainedModel, settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    config = {key: value for key, value in json.loads(model.config.to_json_string(False)).items() if key[0] != "_"}
    config.pop("quantization_config", None)
    config |= {alias: config[name] for alias, name in model.config.attribute_map.items() if name in config}
    if tie_flags(model.config):
        config["tie_word_embeddings"] = is_tied(model)
    # mlx-lm reads the names of transformers 4, and would take its own defaults without them.
    rope = dict(config.get("rope_parameters") or {})
    if "full_attention" in rope:
        config["rope_local_base_freq"], rope = rope["sliding_attention"]["rope_theta"], dict(rope["full_attention"])
    config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if settings:
        kinds = list(settings.values())
        usual = max({json.dumps(kind): kind for kind in kinds}.values(), key=kinds.count)
        config["quantization"] = usual | {module: own for module, own in settings.items() if own != usual}
    return config
