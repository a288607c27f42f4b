"""`plan`."""

import json
import shlex
from typing import Any

import psutil
import torch

from ..checkpoints import folders, modelfiles
from ..checkpoints.examination import examine
from ..checkpoints.files import HubFiles
from ..checkpoints.hub import without_weights
from ..data.samples import clamp_seq_len
from ..evaluation.advice import Advice
from ..planning.planner import Offer, Planner
from ..planning.runtimes import LLAMA_CPP, MLX, RUNTIMES, Runtime
from ..utils.devices import as_device, total_memory
from ..utils.messages import parse_size, printable, size, warn
from ..utils.tables import print_table
from .common import checked_device

_USUAL_CONTEXT = 8192


def _command(name: str, offer: Offer, runtime: Runtime, device: torch.device, trust: bool) -> str:
    out = f"{folders.short_name(name)}-quantized"
    files = [name, f"{out}.gguf" if runtime is LLAMA_CPP else out]
    more = [*(["--device", device.type] if device.type != "cpu" else []), *(["--trust-remote-code"] if trust else [])]
    more += ["--to", "mlx"] if runtime is MLX else []
    parts = [shlex.join(["hf-quant-ext", "quantize", *files, *more]), Advice(offer.arguments, "").flags]
    return " ".join(filter(None, parts))


def _facts(name: str, memory: int | None, context: int | None, runtime: Runtime, trust: bool) -> dict[str, Any]:
    device = as_device(checked_device(None))
    memory = memory or (psutil.virtual_memory().total if device.type == "cpu" else total_memory(device))
    with without_weights(name, trust) as (folder, hub):
        modelfiles.check_model(name, folder)
        found = examine(folder, trust, files=HubFiles(hub) if hub else None)
        found.refuse_damage()
        longest = clamp_seq_len(found.model, context or _USUAL_CONTEXT)
        if context and longest < context:
            warn(f"This model was made for at most {longest} tokens.")
        planner = Planner(found, folders.quantization_config(folder), runtime, context or longest)
        offers = planner.offers(memory)
    rows = [
        {
            "name": offer.label,
            "fits": offer.memory <= memory,
            "bytes": {"weights": offer.file, "cache": offer.cache, "working": offer.working, "total": offer.memory},
            "command": _command(name, offer, runtime, device, trust),
            "quantizing": planner.cost(offer, device)._asdict(),
        }
        for offer in offers
    ]
    download = sum(header.nbytes for header in found.files.headers.values()) if hub else 0
    facts = {"memory": memory, "context": planner.context, "runtime": runtime.name, "device": str(device)}
    return facts | {"download": download, "offers": rows, "left_out": planner.refusals}


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute or so"
    return f"roughly {seconds / 60:.0f} min" if seconds < 2 * 3600 else f"roughly {seconds / 3600:.0f} hours"


def _print(facts: dict[str, Any]) -> None:
    offers = facts["offers"]
    print(f"In {size(facts['memory'])}, for one sequence of {facts['context']:,} tokens in {facts['runtime']}:")
    print_table(
        [(row["name"], *map(size, row["bytes"].values()), "yes" if row["fits"] else "no") for row in offers],
        ("", *offers[0]["bytes"], "fits"),
    )
    for label, reason in facts["left_out"].items():
        print(printable(f"Not {label}: {reason}"))
    if (best := next((row for row in offers if row["fits"]), None)) is None:
        least = min(row["bytes"]["total"] for row in offers)
        print(f"Nothing fits. The least is {size(least)}, and a shorter --context takes less.")
        return
    cost, download = best["quantizing"], f", besides a download of {size(facts['download'])}" * bool(facts["download"])
    print(printable(f"\nThe largest that fits is {best['name']}:\n  {best['command']}"))
    print(
        f"On {facts['device']}, that takes {_duration(cost['seconds'])}, {size(cost['memory'])} of memory, and "
        f"{size(cost['disk'])} of disk{download}. --json gives every row's command."
    )


def run(name: str, memory: str | None, context: int | None, runtime: str, as_json: bool, trust: bool) -> None:
    if (known := RUNTIMES.get(runtime.strip().lower())) is None:
        raise ValueError(f"--runtime must be one of {', '.join(RUNTIMES)}, not {runtime!r}")
    facts = _facts(name, None if memory is None else parse_size("--memory", memory), context, known, trust)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts)
