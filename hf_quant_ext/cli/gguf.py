"""What `quantize` does otherwise for an output that ends in .gguf."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..checkpoints import gate
from ..config.data.sources import BUILTIN
from ..config.gguf import GgufConfig, fitted
from ..exporters import GgufExporter
from ..exporters.base import is_tied
from ..exporters.gguf.blocks import BLOCK
from ..nn import Slot, float_weight, make_packed
from ..tools.advice import Advice
from ..tools.summary import summary
from ..utils.messages import format_names, printable, size
from ..utils.tables import print_table
from .common import print_advice

_EMBEDDING = "embed_tokens"
_INSTEAD = {
    "lm_head_bits": """--overrides '{"lm_head": {"gguf_type": "q8_0"}}' sets the head's type.""",
    "embedding_bits": "The embedding gets --gguf-type, or the head's type if they are tied.",
}


def is_wanted(out: Path) -> bool:
    return out.suffix.lower() == GgufExporter.suffix


def config_from(arguments: dict[str, Any]) -> GgufConfig:
    if unknown := arguments.keys() - (set(GgufConfig.arguments()) - _INSTEAD.keys()):
        name, hint = min(unknown), "Choose with --gguf-type."
        raise ValueError(f"--{name.replace('_', '-')} does not go with a .gguf output. {_INSTEAD.get(name, hint)}")
    return GgufConfig(**arguments)


def write(model: PreTrainedModel, config: GgufConfig, exporter: GgufExporter, path: Path, name: str) -> None:
    slot = Slot(model.get_input_embeddings())
    is_kept = any(_EMBEDDING in pattern for pattern in config.modules_to_not_convert)
    if not (is_tied(model) or is_kept) and (dense := float_weight(slot)).shape[1] % BLOCK == 0:
        weight = config.recipe().solver.solve(dense, fitted(config.scheme({}), dense.shape[1]), dense.dtype, None)
        make_packed(slot, weight, dense.dtype, config.backend)
        slot.module.source = "own"
    gate.check_finite(model)
    exporter.write(model, path, name, requantize=False)


def report(model: PreTrainedModel, config: GgufConfig, exporter: GgufExporter, out: Path, source_bytes: int) -> None:
    print_table([(kind, format_names(names, 8)) for kind, names in exporter.types.items()], ["stored as", "tensors"])
    for note in summary(model).notes:
        print(printable(note))
    out_bytes = out.stat().st_size
    print(f"Wrote {out}: {size(source_bytes)} to {size(out_bytes)} ({out_bytes / source_bytes:.0%}).")
    cannot_calibrate = "uncalibrated" in model.hf_quantizer.facts
    if not (config.needs_data or config.effort == "best" or config.gguf_type == "q8_0" or cannot_calibrate):
        more_text = Advice({"calibration_data": BUILTIN}, "loses less, in several times the time")
        print_advice("What would improve it:", [more_text])
