"""`inspect`, for a GGUF file."""

import json
import math
from typing import Any

from ..checkpoints.gguf_file import GgufFile
from ..utils.errors import CheckpointError
from ..utils.extras import require
from ..utils.messages import format_names, size
from ..utils.tables import print_table

_SAMPLING = "general.sampling."


def _facts(file: GgufFile) -> dict[str, Any]:
    file_types = {int(kind): kind.name for kind in require("gguf", "Reading GGUF").LlamaFileType}
    matrices: dict[str, list[str]] = {}
    for tensor in (tensor for tensor in file.tensors if len(tensor.shape) > 1):
        matrices.setdefault(tensor.kind, []).append(tensor.name.removesuffix(".weight"))
    weights, file_type = sum(math.prod(tensor.shape) for tensor in file.tensors), file.get("general.file_type")
    return {
        "format": "gguf",
        "model": file.get("general.architecture"),
        "name": file.get("general.name"),
        "file_type": file_types.get(file_type, str(file_type)).partition("_")[2] or file_type,
        "quantized_by": file.get("general.quantized_by"),
        "parts": len(file.paths),
        "bytes": file.nbytes,
        "bits_per_weight_overall": 8 * sum(len(tensor.data) for tensor in file.tensors) / max(1, weights),
        "context": file.setting("context_length"),
        "tokenizer": file.get("tokenizer.ggml.model"),
        "has_chat_template": bool(file.get("tokenizer.chat_template")),
        "sampling": {key.removeprefix(_SAMPLING): file.get(key) for key in file.fields if key.startswith(_SAMPLING)},
        "schemes": matrices,
        "damage": [],
    }


def _rows(facts: dict[str, Any]) -> list[tuple[str, object]]:
    sampling = {name: f"{x:.3g}" if isinstance(x, float) else x for name, x in facts["sampling"].items()}
    rows = [
        *((key.replace("_", " "), facts[key]) for key in ("model", "name", "format", "file_type", "quantized_by")),
        ("size", size(facts["bytes"]) + (f", in {facts['parts']} parts" if facts["parts"] > 1 else "")),
        ("bits a weight", f"{facts['bits_per_weight_overall']:.2f} overall"),
        *((key, facts[key]) for key in ("context", "tokenizer")),
        ("chat template", "yes" if facts["has_chat_template"] else "none"),
        ("sampling", ", ".join(f"{name}={value}" for name, value in sampling.items())),
        *((kind, format_names(names, 8)) for kind, names in facts["schemes"].items()),
        ("damage", "none in the headers"),
    ]
    return [row for row in rows if row[1]]


def run(path: str, as_json: bool) -> bool:
    """Whether its headers are sound."""
    try:
        facts = _facts(GgufFile(path))
    except CheckpointError as error:
        facts = {"format": "gguf", "damage": [str(error)]}
    if as_json:
        print(json.dumps(facts, indent=2, default=str))
    else:
        print_table([("damage", found) for found in facts["damage"]] or _rows(facts))
    return not facts["damage"]
