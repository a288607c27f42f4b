"""A folder for mlx-lm."""

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_quant_kernels import QuantizedWeight, Scheme

from ...algorithms.solve import each_matrix, solve
from ...checkpoints.writing import floats
from ...config import ExtConfig
from ...formats import UnsupportedCheckpoint
from ...model.embeddings import tie_flags
from ...model.naming import EXPERT_PARTS, StoredNames, used_transforms
from ...model.structure import default_skips, find_layers, unsupported_reasons
from ...nn import float_weight, make_packed
from ...quantization.selection import select
from ...utils import workspace
from ...utils.messages import format_names
from ..base import Exporter, Rounding, Weight, gate_and_up, is_tied
from . import matrices, trial
from .families import FAMILIES, settings_for, settings_for_other

# How far mlx-lm's logits may be from ours: for a miniature in float32, and where rounding to 16 bits moves them.
_MOST_FOR_MINIATURE, _MOST_DISTANCE = 0.01, 0.1
_OF_MINIATURE = Scheme(8, 32)


class MlxExporter(Exporter):
    def __init__(
        self, empty: PreTrainedModel, source: Path, trust_remote_code: bool, config: ExtConfig | None = None
    ) -> None:
        """`config` is that of the work, unless a checkpoint is converted."""
        settings = empty.config
        if not empty.can_generate() or settings.is_encoder_decoder or settings.get_text_config() is not settings:
            raise UnsupportedCheckpoint(f"We write MLX only for causal models of text, unlike {type(empty).__name__}")
        if config is not None:
            _check_schemes(empty, config)
        self._needs_trial = settings.model_type not in FAMILIES
        if not self._needs_trial:
            self._settings = settings_for(settings, is_tied(empty))
            return
        if any(layer.slot.transposed for layer in find_layers(empty)):
            raise UnsupportedCheckpoint(
                f"mlx-lm rearranges the weights of {settings.model_type} models, in a way that we do not write"
            )
        self._settings = settings_for_other(settings)
        trial.check_installed(settings.model_type)
        self._try_miniature(empty)

    def _try_miniature(self, empty: PreTrainedModel) -> None:
        """It shows before the work what the finished model would show only after."""
        with torch.random.fork_rng([]), tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            model = trial.miniature(empty, Path(folder, "float"))
            layers = find_layers(model)
            kept = default_skips(model, layers) | unsupported_reasons(model, layers)
            for layer in (x for x in layers if x.name not in kept and x.shape[-1] % 32 == 0):
                weight = each_matrix(solve, float_weight(layer.slot), _OF_MINIATURE, torch.float32)
                make_packed(layer.slot, weight, torch.float32, "reference")
            with workspace.using(workspace.Workspace()):
                self._save(model, Path(folder), requantize=False)
            trial.compare(model, Path(folder), _MOST_FOR_MINIATURE)

    def write(self, model: PreTrainedModel, path: Path, name: str, requantize: bool) -> Rounding:
        rounding = self._save(model, path, requantize)
        if self._needs_trial:
            trial.compare(model, path, _MOST_DISTANCE)
        return rounding

    def _save(self, model: PreTrainedModel, path: Path, requantize: bool) -> Rounding:
        weights, rounding = _weights(model), Rounding()
        packed = {key: weight for key, weight in weights.items() if isinstance(weight, QuantizedWeight)}
        if (unheld := [key for key, weight in packed.items() if not matrices.holds(weight)]) and not requantize:
            raise UnsupportedCheckpoint(
                f"MLX cannot hold {format_names(unheld, 3)} ({packed[unheld[0]].scheme}): {matrices.NEEDS}. Ask to "
                "requantize, which writes them at 8 bits."
            )
        tensors = {key: weight for key, weight in weights.items() if isinstance(weight, Tensor)}
        settings: dict[str, dict[str, Any]] = {}
        for key, weight in packed.items():
            module = key.removesuffix(".weight")
            parts, own = matrices.encode(module, weight, model.dtype, rounding)
            parts = workspace.current().spill(f"mlx.{module}", parts)
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            settings |= {module: own} if own else {}
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_torch_state_dict(tensors, path, metadata={"format": "mlx"})
        (path / "config.json").write_text(json.dumps(_config(model, settings) | self._settings, indent=2), "utf-8")
        return rounding


def _check_schemes(empty: PreTrainedModel, config: ExtConfig) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the work gives them
        selection = select(empty, config, StoredNames(get_model_conversion_mapping(empty)))
    schemes = selection.schemes
    unheld = [x.name for x in selection.chosen() if not matrices.always_holds(schemes[x.name], x.shape[-1])]
    if unheld := unheld or [name for name, scheme in schemes.items() if scheme.activations]:
        raise UnsupportedCheckpoint(
            f"MLX cannot run {format_names(unheld, 3)} ({schemes[unheld[0]]}). It takes weight-only integers in groups "
            "that 32 divides, or MXFP4, with no rotation."
        )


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
