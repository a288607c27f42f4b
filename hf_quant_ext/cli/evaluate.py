"""`eval`."""

import importlib.util
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_quant_kernels.files import atomic_write

from ..checkpoints import folders, modelfiles
from ..checkpoints.card.origin import recorded_snapshot
from ..checkpoints.card.readme import write_card
from ..checkpoints.sentence_files import pooling_modes
from ..config import METHODS
from ..data import samples, sources
from ..data.builtin import BuiltinText
from ..evaluation import inputs, language, measures
from ..evaluation.advice import Adviser
from ..evaluation.layers import layer_errors, unreached_parts
from ..finetune import adapters, merging
from ..formats import OUR_KEY
from ..formats.section import labelled
from ..nn import packed_modules
from ..utils.messages import size, warn
from ..utils.tables import print_table
from .common import checked_device, print_advice, tokenizer_of

_PICTURES = (".png", ".svg", ".pdf")
_WORST = 5


class _Pair(NamedTuple):
    model: PreTrainedModel
    base: PreTrainedModel
    folders: tuple[Path, Path]
    section: dict[str, Any]  # our key in the model's config
    trust: bool

    @property
    def pooling(self) -> list[str]:
        return pooling_modes(self.folders[0]) or pooling_modes(self.folders[1])

    def tokenizer(self) -> Any:
        return tokenizer_of([*self.folders], self.trust)


class _Measurement(NamedTuple):
    figures: dict[str, Any]
    text: str  # what they were measured on, for people
    first: samples.Batch
    speeds: dict[str, float]


def _recorded_base(name: str, section: dict[str, Any]) -> str:
    if "adapter" in section:
        raise ValueError(f"{name} has {section['adapter']} merged in. Give that adapter's folder with --against.")
    if "base_model" not in section:
        raise ValueError(f"{name} does not record a base model on the Hub. Give that model with --against.")
    if section.get("changed_in_memory"):
        warn(f"{name} was quantized in memory. Any change made there to {section['base_model']} counts as loss.")
    return section["base_model"]


def load_base(name: str, snapshot: dict[str, Any], device: str, trust: bool) -> tuple[PreTrainedModel, Path]:
    """With its folder. An adapter stands for its base model with the adapter merged in."""
    folder = folders.find_folder(name, or_adapter=True, **snapshot)
    if not modelfiles.is_adapter(folder):
        return folders.load(folder, trust, device_map=device), folder
    adapter = adapters.find_adapter(name, folder, None, None)
    return merging.merged(adapters.with_adapter(adapter, trust, None, "float32")).to(device), adapter.base


def _of_language_model(pair: _Pair, records: Any, tokens: int) -> _Measurement:
    tokenizer = None if records is None else pair.tokenizer()
    # Another seed than calibration's, so that the model is not measured on the text that it was fitted to.
    windows = inputs.windows(pair.base, records, tokenizer, tokens, pair.section.get("settings", {}).get("seed", 0) + 1)
    figures = language.compare(language.logits_of(pair.model), language.logits_of(pair.base), windows)
    with torch.no_grad():
        ours, theirs = (language.decode_speed(model, windows[0][:8]) for model in (pair.model, pair.base))
    text = "text that the base model wrote" if records is None else "a text file"
    speeds = {"tokens_per_second": ours, "base_tokens_per_second": theirs}
    return _Measurement(figures, text, {"input_ids": windows[0][None]}, speeds)


def _of_other_model(pair: _Pair, records: Any, tokens: int) -> _Measurement:
    batches, text = inputs.media(pair.base, records), "files of pictures or sound"
    if not batches:
        tokenizer, calibration = pair.tokenizer(), pair.section.get("calibration", {})
        batches = inputs.texts(pair.base, records, tokenizer, tokens, bool(pair.pooling))
        text = "sentences of hf-quant-ext's built-in text" if records is None else "the lines of a text file"
        if records is None and calibration.get("data") == sources.BUILTIN:
            unused = len(BuiltinText(pair.base, tokenizer).ids) - calibration["tokens"]
            text += ", which it was calibrated on" if unused < sum(map(samples.count_tokens, batches)) else ""
    return _Measurement(measures.compare(pair.model, pair.base, batches, pair.pooling), text, batches[0], {})


def _record(model: PreTrainedModel, folder: Path, figures: dict[str, Any]) -> None:
    """Into config.json too, so that the figures survive another save."""
    config = modelfiles.read_json(folder / "config.json")
    config["quantization_config"][OUR_KEY]["quality"] = figures
    with atomic_write(folder / "config.json") as draft:
        draft.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    model.hf_quantizer.quantization_config.stored[OUR_KEY]["quality"] = figures
    write_card(model, folder)


def _print(found: _Measurement, sizes: list[int], errors: dict[str, float], device: str) -> None:
    rows = [*labelled(found.figures), ("Size", f"{size(sizes[0])}, and the base model's {size(sizes[1])}")]
    if found.speeds:
        rows.append(
            (f"Tokens a second ({device})", "{:.1f}, and the base model's {:.1f}".format(*found.speeds.values()))
        )
    print_table(rows)
    if errors:
        worst = sorted(errors, key=errors.__getitem__, reverse=True)[:_WORST]
        print()
        print_table([(layer, f"{errors[layer]:.1%}") for layer in worst], ["Worst layers", "Own error"])
    print(f"\nThe loss is {measures.size_of_loss(found.figures)}, on {found.text}.")


def read_records(data: Path | None) -> Any:
    try:
        return None if data is None else sources.checked(data)
    except (OSError, ValueError) as error:
        raise ValueError(str(error).replace("calibration_data", "--data").split(" It takes")[0]) from None


def run(
    name: str,
    against: str | None,
    data: Path | None,
    tokens: int,
    plot: Path | None,
    card: bool,
    as_json: bool,
    device: str | None,
    trust: bool,
) -> None:
    if plot is not None and (plot.suffix.lower() not in _PICTURES or not plot.parent.is_dir()):
        raise ValueError(f"--plot must name a {', '.join(_PICTURES)} file in a folder that exists, not {plot}")
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    records, device, folder = read_records(data), checked_device(device), folders.find_folder(name)
    section = (folders.quantization_config(folder) or {}).get(OUR_KEY, {})
    if card and not (section and Path(name).is_dir()):
        raise ValueError("--card needs MODEL to be a local folder that hf-quant-ext saved")
    snapshot = {} if against else recorded_snapshot(section)
    base, base_folder = load_base(against or _recorded_base(name, section), snapshot, device, trust)
    model = folders.load(folder, trust, device_map=device)
    if samples.can_write(model) != samples.can_write(base) or model.main_input_name != base.main_input_name:
        raise ValueError(f"{type(model).__name__} cannot be compared with {type(base).__name__}")
    pair = _Pair(model, base, (folder, base_folder), section, trust)
    is_causal = samples.can_write(base) and not pair.pooling
    if with_media := inputs.media(base, records) if is_causal else None:
        measured = measures.compare_on_media(model, base, with_media)
        found = _Measurement(measured, "files of pictures or sound", with_media[0], {})
    else:
        found = (_of_language_model if is_causal else _of_other_model)(pair, records, tokens)
    if unmeasured := unreached_parts(model, found.first):
        parts = " and ".join(unmeasured)
        missed = f"That leaves the quantized {parts} unmeasured: give pictures or sound as --data"
        found = found._replace(text=f"{found.text}. {missed}")
    if any(module.scheme.has_block_scales and module.scheme.activations for _, module in packed_modules(model)):
        found = found._replace(text=f"{found.text}. That leaves FP4 activations unmeasured: only a server rounds them")
    errors = layer_errors(model, base, found.first)
    sizes = [sum(path.stat().st_size for path in modelfiles.weight_files(place)) for place in pair.folders]
    loss, advice = measures.size_of_loss(found.figures), []
    if loss != "small" and section.get("method") in METHODS:
        advice = Adviser(model, folders.empty_model(folder, trust)).to_lose_less(errors)
    if plot is not None:
        from .plot import draw

        draw(errors, plot)
    figures = found.figures | {"text": found.text}
    if card:
        _record(model, folder, figures)
    if as_json:
        more = {
            "bytes": sizes[0],
            "base_bytes": sizes[1],
            **found.speeds,
            "layer_errors": errors,
            "unmeasured": unmeasured,
        }
        print(json.dumps(figures | more | {"loss": loss, "advice": [item.flags for item in advice]}, indent=2))
    else:
        _print(found, sizes, errors, device)
        print_advice("To lose less, add one of these to the quantize command:", advice)
