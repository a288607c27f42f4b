"""`inspect`. Importing torch and transformers takes seconds, so what the settings alone say is printed first."""

import json
from pathlib import Path
from typing import Any

from ..checkpoints import modelfiles
from ..checkpoints.hub import HubModel, without_weights
from ..utils.errors import CheckpointError
from ..utils.messages import format_names, size
from ..utils.tables import print_table

Rows = list[tuple[str, object]]


def _weight_bytes(folder: Path, hub: HubModel | None) -> int:
    """What is missing or damaged counts for nothing here. The checks report it."""
    try:
        paths = modelfiles.weight_files(folder)
    except CheckpointError:
        return 0
    return sum(hub.sizes[path.name] if hub else path.stat().st_size for path in paths if path.exists())


def _settings(quantization: dict[str, Any]) -> str:
    """Those that fit on a line: ours as they were given, or another tool's."""
    section = quantization.get("hf_quant_ext")
    parts = [section.get("settings"), section.get("later_settings")] if isinstance(section, dict) else [quantization]
    given = {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}
    given.pop("quant_method", None)
    return ", ".join(f"{name}={value}" for name, value in given.items() if isinstance(value, str | int | float))


def _first_rows(config: dict[str, Any], weight_bytes: int) -> Rows:
    quantization = modelfiles.quantization_in(config)
    rows: Rows = [("model", config["model_type"])]
    if isinstance(quantization, dict):
        rows += [("format", quantization.get("quant_method")), ("settings", _settings(quantization))]
    else:
        rows.append(("format", "unknown" if quantization else "not quantized"))
    return [row for row in (*rows, ("size", size(weight_bytes))) if row[1]]


def _checked_rows(facts: dict[str, Any]) -> Rows:
    from ..checkpoints.card.compatibility import Verdict

    rows: Rows = []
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
    return rows + [(label, Verdict(**facts[key])) for key, label in names.items() if key in facts]


def _inspect(name: str, folder: Path, hub: HubModel | None, as_json: bool, trust: bool) -> bool:
    modelfiles.check_model(name, folder)
    config, weight_bytes = modelfiles.config_in(folder), _weight_bytes(folder, hub)
    if config and not as_json:
        print_table(_first_rows(config, weight_bytes))
        print(flush=True)
    from ..tools.inspection import facts_of

    facts = facts_of(folder, weight_bytes, hub, trust)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        print_table(_checked_rows(facts))
    return not facts["damage"] and "unsupported" not in facts


def run(name: str, as_json: bool, trust: bool) -> bool:
    """Whether the checkpoint is sound."""
    with without_weights(name, trust) as (folder, hub):
        return _inspect(name, folder, hub, as_json, trust)
