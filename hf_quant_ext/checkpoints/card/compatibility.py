"""Whether stock transformers and vLLM take a checkpoint, from its `quantization_config` and its layers' schemes."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from hf_quant_kernels import Scheme

from ...formats import OUR_KEY, codec_for
from ...model.structure import Layer, fused_sets, kept_parts, output_head
from ...utils.messages import family, format_names, warn

# By `model_type`, from vLLM 0.35. Its models for these have no head that could be quantized apart from the embedding.
_FLOAT_HEADS = {
    *("bloom", "cohere", "cohere2", "cohere2_moe", "dory", "falcon_h1", "gemma2", "gemma3n", "gemma3n_text"),
    *("gpt_oss", "mamba2", "opt", "qwen3_next", "whisper", "zamba2", "zaya"),
}
# These it builds from layers that are never quantized.
_FLOAT_MODELS = {"mamba", "falcon_mamba"}
# It joins these ones' query, key and value under a name that no config can know.
_UNNAMED_ATTENTION = {"bert", "roberta", "xlm-roberta"}
# And these it cannot build without a plugin.
_ABSENT_MODELS = {"t5", "mt5", "bart", "mbart", "vit", "siglip_vision_model"}


class Verdict(NamedTuple):
    opens: bool
    note: str

    def __str__(self) -> str:
        return f"{'yes' if self.opens else 'no'}, {self.note}"


def stock_transformers(config: dict[str, Any]) -> Verdict:
    codec = codec_for(config)
    if why := codec.stock_refusal(config) or config.get(OUR_KEY, {}).get("stock_transformers"):
        return Verdict(False, f"{why}; import hf_quant_ext first")
    return Verdict(True, codec.stock_needs(config))


def _split_sets(layers: list[Layer], schemes: dict[str, Scheme]) -> list[list[Layer]]:
    """Layers that vLLM runs as one, and whose schemes differ."""
    return [same for same in fused_sets(layers) if len({schemes.get(layer.name) for layer in same}) > 1]


def _misfit(layers: list[Layer], schemes: dict[str, Scheme]) -> str | None:
    """Why vLLM's kernels do not take these shapes. It is known before any work is done."""
    for layer in (layer for layer in layers if layer.name in schemes and schemes[layer.name].rotation):
        if getattr(layer.slot.module, "bias", None) is not None:
            return f"it rotates the inputs of no layer that has a bias, as {family(layer.name)} has"
    for same in fused_sets(layers):
        # vLLM joins the scales of fused parts, so each but the last must end with a whole block.
        for layer in same[:-1] or same:
            scheme, is_halved = schemes.get(layer.name), layer.name.endswith("gate_up_proj")
            rows = layer.shape[-2] // 2 if is_halved else layer.shape[-2]
            is_part = len(same) > 1 or is_halved or layer.name.endswith("qkv_proj")
            if is_part and scheme and scheme.has_short_groups and scheme.group_size and rows % scheme.group_size:
                return f"its FP8 blocks need fused parts that {scheme.group_size} divides, unlike {family(layer.name)}"
    for layer in (layer for layer in layers if layer.is_experts and layer.name in schemes):
        if schemes[layer.name].group_size is None and not schemes[layer.name].activations:
            return "it runs experts with one group a row only on Marlin, which it does not choose on an H100"
    return None


def warn_of_serving(layers: list[Layer], schemes: dict[str, Scheme]) -> None:
    if split := _split_sets(layers, schemes):
        example = "; ".join(f"{layer.name}: {schemes.get(layer.name, 'floating point')}" for layer in split[0])
        warn(
            f"vLLM runs sibling layers as one and needs them to share a scheme, but {len(split)} sets differ, such as "
            f"{example}. transformers runs this model; stock vLLM will not serve it."
        )
    if why := _misfit(layers, schemes):
        warn(f"transformers runs this model, but vLLM will not serve it everywhere: {why}.")


def _architectures(may_import: bool) -> Collection[str] | None:
    """Those that an installed vLLM has. Importing it takes seconds and changes the environment."""
    if "vllm" not in sys.modules and not (may_import and importlib.util.find_spec("vllm")):
        return None
    try:
        return importlib.import_module("vllm").ModelRegistry.get_supported_archs()
    except Exception:  # it does not start here, which the verdict says as if it were not installed
        return None


def _lacks_model(model: PreTrainedModel, architectures: Collection[str] | None) -> str | None:
    name, kind = type(model).__name__, model.config.model_type
    if architectures is None:
        return f"it has no {kind} model" if kind in _ABSENT_MODELS else None
    # It makes embedding models and classifiers from language models.
    language_model = re.sub(r"(Model|For(Sequence|Token)Classification)$", "ForCausalLM", name)
    # Any other it runs on transformers' own code, if that lets it bring its attention.
    has_fallback = model.is_backend_compatible() and not model.config.is_encoder_decoder
    is_served = has_fallback or name in architectures or language_model in architectures
    return None if is_served else f"it has no model for {name}"


def _format_refusal(
    model: PreTrainedModel, config: dict[str, Any], layers: list[Layer], schemes: dict[str, Scheme]
) -> str | None:
    packed = [(layer, schemes[layer.name]) for layer in layers if layer.name in schemes]
    experts, kinds = [scheme for layer, scheme in packed if layer.is_experts], _model_types(model)
    if kinds & _FLOAT_MODELS:
        return "it does not quantize this model's layers"
    if kinds & _FLOAT_HEADS and any(layer.slot.module is output_head(model) for layer, _ in packed):
        return "its model for this family cannot have a quantized head"
    if config.get(OUR_KEY, {}).get("stored_once"):
        return "it cannot tie a head to a quantized embedding"
    if any(layer.is_embedding for layer, _ in packed):
        return "only some of its models can have a quantized embedding"
    codec = codec_for(config)
    if any(scheme.reordered for _, scheme in packed):
        return "it runs no groups in activation order"
    if unsupported_reason := codec.vllm_refusal(config, set(schemes.values())):
        return unsupported_reason
    if codec.vllm_reader == "plugin":
        if any(scheme.rotation and not scheme.is_trellis for _, scheme in packed):
            return "our plugin, which this format needs, runs no rotation"
        if any(not (scheme.is_weight_only_integer or scheme.is_trellis) for _, scheme in packed):
            return "our plugin, which this format needs, runs only weight-only layers"
        return "our plugin, which this format needs, does not run experts" if experts else None
    if codec.vllm_reader is None or config["quant_method"] != codec.name:
        return f"it does not know the name {config['quant_method']!r}; convert the checkpoint"
    if split := [layer.name for same in _split_sets(layers, schemes) for layer in same]:
        return f"it runs {format_names(split, 3)} as one layer, and their schemes differ"
    if any(scheme.bits == 1 for _, scheme in packed):
        return "it has no 1-bit kernel"
    if any(layer.slot.transposed and not layer.is_experts and scheme.activations for layer, scheme in packed):
        return "it transposes Conv1D weights that are stored transposed already"
    if any(scheme.is_integer and scheme.activations == "static" for scheme in experts):
        return "it rejects experts with static int8 activations"
    return _misfit(layers, schemes) or _unmatched(model, config, layers, schemes)


def _unmatched(
    model: PreTrainedModel, config: dict[str, Any], layers: list[Layer], schemes: dict[str, Scheme]
) -> str | None:
    """vLLM names some models' layers in its own way, so a plain name in the config picks none of them."""
    if model.config.model_type in _UNNAMED_ATTENTION:
        is_kept = any(layer.name.endswith(".query") and layer.name not in schemes for layer in layers)
        if is_kept or len(set(schemes.values())) > 1:
            return "it has other names for this model's attention layers, so all layers need one scheme"
    if not model.config.is_encoder_decoder:
        return None
    names = config.get("ignore") or config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    has_patterns = any(name.startswith("re:") or name.endswith(".") for name in names)
    parts = tuple(f"{name}." for name in kept_parts(model))
    floats = [x.name for x in layers if x.name not in schemes and family(x.name) != x.name]
    by_substring = codec_for(config).skips_by_substring
    missed = [name for name in floats if not has_patterns or (by_substring and not name.startswith(parts))]
    return f"it has other names for {format_names(missed, 2)}, and would take them for quantized" if missed else None


def may_have_packed_head(model: Any) -> bool:
    """In vLLM."""
    return isinstance(model, PreTrainedModel) and not _model_types(model) & _FLOAT_HEADS


def _model_types(model: PreTrainedModel) -> set[str]:
    return {model.config.model_type, model.config.get_text_config().model_type}


def vllm(
    model: PreTrainedModel,
    config: dict[str, Any],
    layers: list[Layer],
    schemes: dict[str, Scheme],
    may_import: bool = False,
) -> Verdict:
    architectures, used = _architectures(may_import), set(schemes.values())
    if unsupported_reason := _lacks_model(model, architectures) or _format_refusal(model, config, layers, schemes):
        return Verdict(False, unsupported_reason)
    packs = [scheme for scheme in used if scheme.is_weight_only_integer]
    if codec_for(config).vllm_reader == "plugin":
        note = "with the plugin, which comes with hf-quant-ext"
    elif any(scheme.bits not in (4, 8) or scheme.group_size not in (None, 32, 64, 128) for scheme in packs):
        note = "but its Marlin kernels take only 4 or 8 bits in groups of 32, 64 or 128"
    elif any(scheme.is_integer and scheme.activations for scheme in used):
        note = "but not on Blackwell GPUs, where it has no int8 kernel"
    elif any(scheme.has_block_scales and scheme.activations for scheme in used):
        note = "with FP4 activations only on Blackwell GPUs"
    else:
        note = "as it is"
    if any(scheme.rotation and not scheme.is_trellis for scheme in used):
        note += "; on one NVIDIA GPU, as it cannot shard a rotation"
    if architectures is None:
        note += "; only the format was checked, and not that it has this model"
    return Verdict(True, note)
