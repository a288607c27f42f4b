"""What `inspect` finds by checking a checkpoint's headers against its model."""

from pathlib import Path
from typing import Any

from ..checkpoints import folders
from ..checkpoints.card import compatibility
from ..checkpoints.examination import examine
from ..checkpoints.files import HubFiles
from ..checkpoints.hub import HubModel
from ..checkpoints.inventory import CARRIED
from ..formats import OUR_KEY, CheckpointError, UnsupportedCheckpoint
from ..model.structure import default_skips, find_layers


def facts_of(folder: Path, size: int, hub: HubModel | None, trust: bool) -> dict[str, Any]:
    """`size` is that of the weight files."""
    facts: dict[str, Any] = {"format": "unknown", "damage": []}
    try:
        config = folders.quantization_config(folder)
        facts["format"] = config.get("quant_method") if config else "not quantized"
        model, files, locator, entries, inventory, _ = examine(folder, trust, files=HubFiles(hub) if hub else None)
        facts["bytes"] = size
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
