"""`inspect`."""

import json
from pathlib import Path
from typing import Any

from ..checkpoints import compatibility, modelfiles
from ..checkpoints.inventory import CARRIED
from ..formats import OUR_KEY, CheckpointError, UnsupportedCheckpoint
from ..model.structure import default_skips, find_layers
from ..tools import folders
from ..tools.examination import examine
from ..utils.messages import format_names, size
from .common import print_table


def _facts(folder: Path, trust: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"format": "unknown", "damage": []}
    try:
        config = folders.quantization_config(folder)
        facts["format"] = config.get("quant_method") if config else "not quantized"
        model, files, locator, entries, inventory = examine(folder, trust)
        facts["bytes"] = sum(path.stat().st_size for path in modelfiles.weight_files(folder))
        facts["damage"] = inventory.damage()
    except UnsupportedCheckpoint as error:
        return facts | {"unsupported": str(error)}
    except CheckpointError as error:
        return facts | {"damage": [str(error)]}
    if not config:
        return facts
    layers, schemes = find_layers(model), {entry.layer.name: entry.scheme for entry in entries if entry.layer}
    layers += [entry.layer for entry in entries if entry.layer and entry.layer.is_embedding]
    recorded = {name: why for why, names in config.get(OUR_KEY, {}).get("kept", {}).items() for name in names}
    reasons = default_skips(model, layers) | recorded
    facts["schemes"], facts["skipped"] = {}, {}
    for layer in layers:
        if layer.name in schemes:
            facts["schemes"].setdefault(str(schemes[layer.name]), []).append(layer.name)
        else:
            facts["skipped"].setdefault(reasons.get(layer.name, "no reason recorded"), []).append(layer.name)
    if carried := inventory.carried(config).matrices():
        facts["skipped"][CARRIED] = carried
    stored = sum(files.headers[key].nbytes for entry in entries for key in entry.tensors)
    facts["bits_per_quantized_weight"] = 8 * stored / sum(locator.state[entry.key].numel() for entry in entries)
    facts["bits_per_weight_overall"] = 8 * facts["bytes"] / model.num_parameters()
    if not facts["damage"]:
        facts["transformers"] = compatibility.stock_transformers(config)._asdict()
        facts["vllm"] = compatibility.vllm(model, config, layers, schemes, may_import=True)._asdict()
    return facts


def run(folder: Path, as_json: bool, trust: bool) -> bool:
    """Whether the checkpoint is sound."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    facts = _facts(folders.find_folder(folder), trust)
    rows: list[tuple[str, object]] = [("format", facts["format"])]
    if "bytes" in facts:
        rows.append(("size", size(facts["bytes"])))
    if "schemes" in facts:
        bits = facts["bits_per_quantized_weight"], facts["bits_per_weight_overall"]
        rows.append(("bits a weight", "{:.2f} in quantized layers, {:.2f} overall".format(*bits)))
        rows += [(scheme, format_names(names, 8)) for scheme, names in facts["schemes"].items()]
        rows += [(f"skipped: {reason}", format_names(names, 8)) for reason, names in facts["skipped"].items()]
    if "unsupported" in facts:
        rows.append(("not checked", f"hf-quant-ext does not read this: {facts['unsupported']}"))
    else:
        rows += [("damage", found) for found in facts["damage"] or ["none in the headers"]]
    names = {"transformers": "stock transformers", "vllm": "vLLM"}
    rows += [(label, compatibility.Verdict(**facts[key])) for key, label in names.items() if key in facts]
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        print_table(rows)
    return not facts["damage"] and "unsupported" not in facts
