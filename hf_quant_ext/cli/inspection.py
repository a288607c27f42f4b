"""`inspect`: the loader's own checks, run on an empty model against the files' headers."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from .. import folders
from ..checkpoints import readers
from ..checkpoints.files import Files
from ..checkpoints.reading import Entry, Locator, read_entries
from ..formats import OUR_KEY, CheckpointError, Unsupported, reader_for
from ..messages import listed, size
from ..structure import default_skips, find_layers
from .common import print_table


def _empty_model(folder: Path, trust: bool) -> Any:
    kind, config = folders.model_class(folder, trust), AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    with torch.device("meta"):
        return kind.from_config(config, trust_remote_code=trust) if hasattr(kind, "from_config") else kind(config)


def _float_damage(model: Any, files: Files, locator: Locator, entries: list[Entry]) -> list[str]:
    taken, ties = {key for entry in entries for key in entry.tensors}, model.all_tied_weights_keys
    filled, damage = {entry.key for entry in entries}, []
    for key in sorted(files.headers.keys() - taken):
        filled.update(locator.filled_by(key))
        target = None if locator.converted(key) else locator.plain(key)
        if target and tuple(locator.state[target].shape) != files.headers[key].shape:
            damage.append(
                f"{key} has the shape {list(files.headers[key].shape)}, not {list(locator.state[target].shape)}"
            )
    filled |= {key for pair in ties.items() if filled.intersection(pair) for key in pair}
    missing = [key for key, _ in model.named_parameters() if key not in filled]
    return damage + [f"The checkpoint lacks {listed(missing)}"] * bool(missing)


def examine(folder: Path, trust: bool) -> dict[str, Any]:
    config = folders.quantization_config(folder)
    facts: dict[str, Any] = {"format": config.get("quant_method") if config else "not quantized", "damage": []}
    try:
        paths = folders.weight_files(folder)
        files, model = Files(paths), _empty_model(folder, trust)
        facts["bytes"] = sum(path.stat().st_size for path in paths)
        locator = Locator(model, get_model_conversion_mapping(model))
        entries = read_entries(model, files, reader_for(config), locator, OUR_KEY in config) if config else []
        facts["damage"] = _float_damage(model, files, locator, entries)
    except Unsupported as error:
        return facts | {"unsupported": str(error)}
    except CheckpointError as error:
        return facts | {"damage": [str(error)]}
    if not config:
        return facts
    layers, schemes = find_layers(model), {entry.layer.name: entry.scheme for entry in entries if entry.layer}
    recorded = {name: why for why, names in config.get(OUR_KEY, {}).get("kept", {}).items() for name in names}
    reasons = default_skips(model, layers) | recorded
    facts["schemes"], facts["skipped"] = {}, {}
    for layer in layers:
        if layer.name in schemes:
            facts["schemes"].setdefault(str(schemes[layer.name]), []).append(layer.name)
        else:
            facts["skipped"].setdefault(reasons.get(layer.name, "no reason recorded"), []).append(layer.name)
    stored = sum(files.headers[key].nbytes for entry in entries for key in entry.tensors)
    facts["bits_per_quantized_weight"] = 8 * stored / sum(locator.state[entry.key].numel() for entry in entries)
    facts["bits_per_weight_overall"] = 8 * facts["bytes"] / model.num_parameters()
    if not facts["damage"]:
        facts["transformers"] = readers.stock_transformers(config)._asdict()
        facts["vllm"] = readers.vllm(config, layers, schemes)._asdict()
    return facts


def run(folder: Path, as_json: bool, trust: bool) -> bool:
    """Whether the checkpoint is sound."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    facts = examine(folders.find_folder(folder), trust)
    rows: list[tuple[str, object]] = [("format", facts["format"])]
    if "bytes" in facts:
        rows.append(("size", size(facts["bytes"])))
    if "schemes" in facts:
        bits = facts["bits_per_quantized_weight"], facts["bits_per_weight_overall"]
        rows.append(("bits a weight", "{:.2f} in quantized layers, {:.2f} overall".format(*bits)))
        rows += [(scheme, listed(names, 8)) for scheme, names in facts["schemes"].items()]
        rows += [(f"skipped: {reason}", listed(names, 8)) for reason, names in facts["skipped"].items()]
    if "unsupported" in facts:
        rows.append(("not checked", f"hf-quant-ext does not read this: {facts['unsupported']}"))
    else:
        rows += [("damage", found) for found in facts["damage"] or ["none in the headers"]]
    names = {"transformers": "stock transformers", "vllm": "vLLM"}
    rows += [(label, readers.Verdict(**facts[key])) for key, label in names.items() if key in facts]
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        print_table(rows)
    return not facts["damage"] and "unsupported" not in facts
