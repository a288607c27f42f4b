"""`eval`."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_quant_kernels.files import atomic_write

from ..calibration import samples
from ..calibration.preprocessing import token_ids
from ..checkpoints import modelfiles
from ..checkpoints.card import write_card
from ..config.data import sources
from ..config.data.records import WithMedia
from ..formats import OUR_KEY
from ..tools import evaluate, folders
from ..utils.messages import size
from .common import checked_device, print_table, tokenizer_of

_PICTURES = (".png", ".svg", ".pdf")
_WORST = 5


def _windows(
    base: PreTrainedModel, records: Any, tokenizer: PreTrainedTokenizerBase, tokens: int, seed: int
) -> list[Tensor]:
    if records is None:
        length = min(samples.SELF_TOKENS, tokens)
        return list(samples.generate_samples(base, -(-tokens // length), seed, length))
    windows: list[Tensor] = []
    for item in records.items:
        item = item.words if isinstance(item, WithMedia) else item
        wanted = tokens - sum(map(len, windows))
        if wanted > 1:  # few tokens are longer than 20 characters
            ids = token_ids(item[: 20 * wanted] if isinstance(item, str) else item, tokenizer)[:wanted]
            windows += [part for part in ids.split(samples.clamp_seq_len(base, samples.SAMPLE_TOKENS)) if len(part) > 1]
    if not windows:
        raise ValueError("the text is too short: it needs at least two tokens")
    return windows


def _record(model: PreTrainedModel, folder: Path, quality: dict[str, Any]) -> None:
    """Into config.json too, so that the figures survive another save."""
    config = modelfiles.read_json(folder / "config.json")
    config["quantization_config"][OUR_KEY]["quality"] = quality
    with atomic_write(folder / "config.json") as draft:
        draft.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    model.hf_quantizer.quantization_config.stored[OUR_KEY]["quality"] = quality
    write_card(model, folder)


def run(
    name: str,
    against: str,
    text: Path | None,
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
    try:
        records = None if text is None else sources.checked(text)
    except (OSError, ValueError) as error:
        raise ValueError(str(error).replace("calibration_data", "--text").split(" It takes")[0]) from None
    device, places = checked_device(device), [folders.find_folder(name), folders.find_folder(against)]
    section = (folders.quantization_config(places[0]) or {}).get(OUR_KEY)
    if card and not (section and Path(name).is_dir()):
        raise ValueError("--card needs MODEL to be a local folder that hf-quant-ext saved")
    tokenizer = None if records is None else tokenizer_of([*places], trust)
    model, base = (folders.load(place, trust, device_map=device) for place in places)
    if not all(m.can_generate() and samples.takes_tokens(m) and not m.config.is_encoder_decoder for m in (model, base)):
        raise ValueError(f"eval measures causal language models, not {type(model).__name__} and {type(base).__name__}")
    # Another seed than calibration's, so that the model is not measured on the text that it was fitted to.
    windows = _windows(base, records, tokenizer, tokens, (section or {}).get("settings", {}).get("seed", 0) + 1)
    quality: dict[str, Any] = evaluate.compare(model, base, windows)
    quality["text"] = "text that the base model wrote" if text is None else "a text file"
    errors = evaluate.layer_errors(model, base, windows[0])
    sizes = [sum(path.stat().st_size for path in modelfiles.weight_files(place)) for place in places]
    with torch.no_grad():
        speeds = [evaluate.decode_speed(m, windows[0][:8]) for m in (model, base)]
    if plot is not None:
        from .plot import draw

        draw(errors, plot)
    if card:
        _record(model, places[0], quality)
    if as_json:
        more: dict[str, float] = {"bytes": sizes[0], "base_bytes": sizes[1]}
        more |= {"tokens_per_second": speeds[0], "base_tokens_per_second": speeds[1]}
        print(json.dumps(quality | more | {"layer_errors": errors}, indent=2))
        return
    rows = [
        ("perplexity", f"{quality['perplexity']:.3f}", f"{quality['base_perplexity']:.3f}"),
        ("KL from the base", f"{quality['kl']:.4f}", ""),
        ("top-token agreement", f"{quality['top_token_agreement']:.1%}", ""),
        ("size", *map(size, sizes)),
        (f"tokens a second ({device})", *(f"{speed:.1f}" for speed in speeds)),
    ]
    print_table(rows, ["", "model", "base"])
    print(f"On {quality['tokens']} tokens of {quality['text']}.")
    if errors:
        worst = sorted(errors, key=errors.__getitem__, reverse=True)[:_WORST]
        print_table([(layer, f"{errors[layer]:.1%}") for layer in worst], ["worst layers", "own error"])
