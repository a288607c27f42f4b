"""Our own key in a `quantization_config`."""

from typing import Any

from .base import CheckpointError

OUR_KEY = "hf_quant_ext"
FORMAT_VERSION = 2
# In the config of a float model that was expanded from a quantized one.
DEQUANTIZED = "hf_quant_ext_dequantized"
# The figures that `eval` records, with their labels and how they are rounded.
FIGURES = {
    "kl": ("KL divergence from the base model", ".3g"),
    "top_token_agreement": ("Top-token agreement", ".1%"),
    "same_outputs": ("Outputs that are the same", ".1%"),
    "output_overlap": ("Tokens that the outputs share", ".1%"),
    "label_agreement": ("Label agreement", ".1%"),
    "correlation": ("Rank correlation of the scores", ".4f"),
    "cosine": ("Cosine to the base model's vectors", ".4f"),
    "least_cosine": ("Lowest cosine", ".4f"),
    "neighbour_agreement": ("Nearest neighbours in common", ".1%"),
    "perplexity": ("Perplexity", ".2f"),
    "base_perplexity": ("Perplexity of the base model", ".2f"),
    "tokens": ("Tokens measured", ",.0f"),
    "samples": ("Samples measured", ",.0f"),
}
MEASUREMENTS = ("quality", "comparison")  # older checkpoints have the second, for models that do not write
# The form of each field of our key: a type, [the form of each item], or {a key, or str for any: the form of its value}.
# A key that ends in "?" may be absent.
_SECTION: dict[str, Any] = {
    "method": str,
    "settings": dict,
    "later_settings": dict,
    "uncalibrated": str,
    "base_model": str,
    "revision": str,  # the base model's commit
    "subfolder": str,
    "adapter": str,  # what was merged into the base model
    "changed_in_memory": bool,  # so the base model's files may not hold the weights that were quantized
    "folded_before": bool,  # the weights came from a quantized model with folded scales
    "source": {"format": str, "scheme": str, "layers_kept": int},  # if that was quantized too
    "stored_once": bool,  # a tied head and embedding
    "license": {str: str},
    "task": {str: [str]},
    "kept": {str: [str]},
    "calibration": {"tokens": int, "notes": [str], "algorithms?": [str], "data?": str, "folded?": bool},
    **{field: {f"{name}?": (int, float) for name in FIGURES} for field in MEASUREMENTS},
    "packed_head": bool,
    "shared_embedding": bool,
    "stock_transformers": str,
}


def saved_settings(section: dict[str, Any]) -> dict[str, Any]:
    """The config's arguments. Older checkpoints have some of them under another key."""
    return section.get("settings", {}) | section.get("later_settings", {})


def describe_source(source: dict[str, Any]) -> str:
    kept = f"; {source['layers_kept']} layers kept their codes" if source["layers_kept"] else ""
    return f"quantized already, as {source['format']} ({source['scheme']}){kept}"


def labelled(figures: dict[str, Any]) -> list[tuple[str, str]]:
    return [(label, format(figures[name], form)) for name, (label, form) in FIGURES.items() if name in figures]


def _has_form(value: Any, form: Any) -> bool:
    if isinstance(form, list):
        return isinstance(value, list) and all(_has_form(item, form[0]) for item in value)
    if not isinstance(form, dict):
        return isinstance(value, form)
    if not isinstance(value, dict):
        return False
    if str in form:
        return all(_has_form(item, form[str]) for item in value.values())
    fields = {name.rstrip("?"): wanted for name, wanted in form.items() if name[-1] != "?" or name[:-1] in value}
    return all(_has_form(value.get(name), wanted) for name, wanted in fields.items())


def our_section(config: dict[str, Any]) -> dict[str, Any] | None:
    if OUR_KEY not in config:
        return None
    section = config[OUR_KEY]
    version = section.get("format_version") if isinstance(section, dict) else None
    if type(version) is not int or version < 1:
        raise CheckpointError(f"quantization_config.{OUR_KEY} has no valid format_version: {version!r}")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"This checkpoint has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade hf-quant-ext."
        )
    for name, form in _SECTION.items():
        if name in section and not _has_form(section[name], form):
            raise CheckpointError(f"quantization_config.{OUR_KEY}.{name} is damaged: {repr(section[name])[:100]}")
    return section
