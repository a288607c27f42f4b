"""What was done to a quantized model's weights, which decides what an adapter fits and where it can be merged."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from ..checkpoints.card.origin import Origin, recorded_snapshot
from ..checkpoints.inventory import Carried
from ..checkpoints.modelfiles import ADAPTER_CONFIG, ADAPTER_NOTE, read_json
from ..config import METHODS, ExtConfig
from ..formats import AwqCodec

# On a dequantized model, the quantizer that it had, if that carries tensors.
FORMER_QUANTIZER = "_former_quantizer"
_DOWNLOAD_ARGUMENTS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def our_quantizer(model: nn.Module) -> Any:
    """None for a float model, and for one that another library runs."""
    quantizer = vars(model).get("hf_quantizer")
    return quantizer if isinstance(getattr(quantizer, "quantization_config", None), ExtConfig) else None


def carried_by(model: nn.Module) -> Carried:
    """The tensors of its source that transformers does not load. They outlast `dequantize()`."""
    quantizer = our_quantizer(model) or vars(model).get(FORMER_QUANTIZER)
    return Carried() if quantizer is None else quantizer.carried


@contextlib.contextmanager
def with_former_quantizer(model: PreTrainedModel) -> Iterator[None]:
    model.hf_quantizer = vars(model)[FORMER_QUANTIZER]
    try:
        yield
    finally:
        vars(model).pop("hf_quantizer", None)


def has_folded_scales(model: nn.Module) -> bool:
    """Whether any of its layers read other coordinates than the float model's do."""
    quantizers = filter(None, map(our_quantizer, model.modules()))
    return any(is_folded(quantizer.quantization_config, quantizer.facts) for quantizer in quantizers)


def is_folded(config: Any, facts: dict[str, Any]) -> bool:
    """For a checkpoint's config, and what it records."""
    calibration = facts.get("calibration")
    if config.method not in METHODS:
        return config.stored.get("quant_method") == AwqCodec.name
    folds = calibration is not None and calibration.get("folded", config.recipe().scaling is not None)
    return bool(folds or facts.get("folded_before"))


def float_source(model: PreTrainedModel) -> dict[str, Any] | None:
    """The arguments of `from_pretrained` that give the very weights that were quantized, if any do."""
    quantizer = model.hf_quantizer
    had_other_weights = quantizer.facts.keys() & {"adapter", "changed_in_memory", "source"}
    if quantizer.quantization_config.method not in METHODS or had_other_weights:
        return None
    if quantizer.loaded_from or not quantizer.origin.base_model:
        return quantizer.loaded_from
    return {"pretrained_model_name_or_path": quantizer.origin.base_model, **recorded_snapshot(quantizer.origin.saved())}


def record(model: PreTrainedModel, history: dict[str, Any]) -> None:
    """For weights that did not come straight from their origin. `history` has fields of our key."""
    quantizer = model.hf_quantizer
    quantizer.origin = Origin(*map(history.get, Origin._fields))
    quantizer.facts |= {name: value for name, value in history.items() if name not in Origin._fields}
    quantizer.refresh(model)


def note_base_of_adapters(model: nn.Module, folder: Path, names: Iterable[str]) -> None:
    """After a save of adapters. Their config has only the base's name, and that may come to mean other weights."""
    note: dict[str, Any] = {"base_has_folded_scales": True} if has_folded_scales(model) else {}
    for quantizer in filter(None, map(our_quantizer, model.modules())):
        note |= quantizer.snapshot
    for place in (folder, *(folder / name for name in names)):
        if not (place / ADAPTER_CONFIG).is_file():
            continue
        if note:
            (place / ADAPTER_NOTE).write_text(json.dumps(note) + "\n")
        else:
            (place / ADAPTER_NOTE).unlink(missing_ok=True)


def note_on_base(adapter: Path) -> dict[str, Any]:
    return read_json(adapter / ADAPTER_NOTE) if (adapter / ADAPTER_NOTE).is_file() else {}


def check_adapter_fits(model: nn.Module, source: str, options: dict[str, Any]) -> None:
    """Folded scales change what a layer's inputs mean, so an adapter fits only the kind of base that it was trained on.

    `source` and `options` are the arguments that the adapter is being loaded with.
    """
    if not has_folded_scales(model):
        if note_on_base(Path(source, options.get("subfolder") or "")).get("base_has_folded_scales"):
            raise ValueError(
                "This adapter was trained over a quantized model with folded scales, and fits only that one. The "
                "command takes it as --base. If it was never saved, quantize again with the same settings and data."
            )
        return
    where = {name: options[name] for name in _DOWNLOAD_ARGUMENTS if options.get(name)}
    folder = Path(cached_file(source, ADAPTER_CONFIG, **where)).parent
    with contextlib.suppress(OSError):  # most adapters have none
        cached_file(source, ADAPTER_NOTE, **where)
    # One that was trained without us has no note, and names the quantized checkpoint.
    checkpoints = [m.name_or_path for m in model.modules() if (ours := our_quantizer(m)) and ours.pre_quantized]
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not (note_on_base(folder).get("base_has_folded_scales") or base in checkpoints):
        raise ValueError(
            f"Calibration folded scales into this model, so an adapter that was trained on {base or 'another'} does "
            "not fit it. Quantize with fold_scales=False to share adapters with the float model. If that is this very "
            "checkpoint, give the adapter's base_model_name_or_path the name that you load it by."
        )
