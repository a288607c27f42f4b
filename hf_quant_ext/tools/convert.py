"""`convert`: from any format that we read to any that we write."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_quant_kernels import dequantize

from ..algorithms.exact import exactly
from ..algorithms.solve import each_matrix, solve
from ..checkpoints import folders, gate, modelfiles
from ..checkpoints.companions import Companions, companions_of, describe_left_behind
from ..checkpoints.examination import examine
from ..checkpoints.files import Files
from ..checkpoints.qmodel import unpickle_to
from ..checkpoints.staging import FileStage, Stage
from ..checkpoints.writing import refusal_for
from ..config import HqqExtConfig
from ..exporters import EXPORTERS, Rounding
from ..finetune import adapters
from ..formats import CompressedCodec, HqqExtCodec, UnsupportedCheckpoint, Writer, writers
from ..formats.section import MEASUREMENTS
from ..integrations.transformers.quantizer import ExtQuantizer
from ..nn import Packed, packed_modules
from ..utils import workspace
from ..utils.messages import format_names, size

_NOTABLE_GROWTH = 1.15  # a tokenizer and float32 norms add less


@dataclass(frozen=True)
class Conversion:
    folder: Path  # or for GGUF, the file
    changed_layers: list[str]  # those whose values the target could not hold
    added_error: float  # the root of the squared change over the squared weights, across all quantized layers
    left_behind: tuple[str, ...] = ()  # the source's files that no loader reads
    growth: str = ""  # a sentence, if the result is larger than its source
    merged: str = ""  # the adapter's name, if the source was one

    def __str__(self) -> str:
        files = f" {describe_left_behind(self.left_behind)}" if self.left_behind else ""
        files += f" {self.growth}" if self.growth else ""
        if self.merged:
            return f"Wrote {self.folder}, with {self.merged} merged into its base.{files}"
        if not self.changed_layers:
            return f"Wrote {self.folder} with the same weights.{files}"
        error = f"{self.added_error:.2%}" if self.added_error >= 1e-4 else "under 0.01%"
        return f"Wrote {self.folder}. Rounding {len(self.changed_layers)} layers again added {error} error.{files}"


def convert(
    source: str | Path,
    out: str | Path,
    to: str = CompressedCodec.name,
    *,
    requantize: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Conversion:
    """Rewrite a quantized checkpoint, or a `qmodel.pt` folder of hqq or Pruna, in another format.

    Args:
        source: A folder or a Hub name. For `"bf16"`, it may be a PEFT adapter, which is merged into its base.
        out: The folder to write, or for GGUF a file that ends in `.gguf`. It appears only when whole.
        to: `"compressed-tensors"`, `"awq"`, `"hqq_ext"`, `"mxfp4"` (gpt-oss's), `"gguf"`, `"mlx"`, or `"bf16"`, a
            plain model with each weight rounded to that.
        requantize: Where a quantized target cannot hold the values, round them again. Without this, that is an error.
        overwrite: Replace a model that is at `out`. Other files there are kept.
        trust_remote_code: Run the model's own code, if it has any.
    """
    if to not in (targets := (*writers(), *EXPORTERS, "bf16")):
        raise ValueError(f"the target format must be one of {', '.join(targets)}, not {to!r}")
    suffix = EXPORTERS[to].suffix if to in EXPORTERS else None
    if suffix and Path(out).suffix.lower() != suffix:
        raise ValueError(f"{to} is one file, so the output must end in {suffix}, unlike {out}")
    folder, stage = folders.find_folder(source, or_adapter=to == "bf16"), FileStage(out) if suffix else Stage(out)
    if modelfiles.is_adapter(folder):
        return _merge(adapters.find_adapter(str(source), folder, None, None), stage, overwrite, trust_remote_code)
    pickled = (folder / "qmodel.pt").exists()
    modelfiles.check_no_adapter(str(source), folder)
    companions = Companions({}, []) if suffix else companions_of(folder)
    with stage.building("convert", [folder], overwrite, list(companions.carried)):
        readable = unpickle_to(folder, stage.folder / "unpickled") if pickled else folder
        if folders.quantization_config(readable) is None:
            hint = f" The quantize command writes a {suffix} file from it." if suffix else ""
            raise ValueError(f"{source} is not quantized, so there is nothing to convert.{hint}")
        examination = examine(readable, trust_remote_code)
        examination.refuse_damage()
        exporter = EXPORTERS[to](examination.model, folder, trust_remote_code) if to in EXPORTERS else None
        (held := stage.folder / "held").mkdir(exist_ok=True)  # not among the pieces, which a failure would leave
        with warnings.catch_warnings(), workspace.using(workspace.FolderWorkspace(held)):
            warnings.filterwarnings("ignore", ".*slower torch kernels")  # the model will not run
            model = folders.load(readable, trust_remote_code)
            assert isinstance(model.hf_quantizer, ExtQuantizer)
            examination.leave_out_absent(model)
            gate.check_finite(model)
            companions.copy_to(stage.result)
            if exporter is not None:
                rounding = exporter.write(model, stage.draft, folders.short_name(source), requantize)
            else:
                rounding = _to_bfloat(model) if to == "bf16" else _to_format(model, writers()[to], requantize)
                if to != "bf16":
                    stage.keep_card()
                model.save_pretrained(stage.result)
                examine(stage.result, trust_remote_code).refuse_damage()
        growth = _growth(examination.files, stage.draft) if suffix else ""
    return Conversion(stage.out, rounding.layers, rounding.error, tuple(companions.left_behind), growth)


def _merge(adapter: adapters.Adapter, stage: Stage, overwrite: bool, trust: bool) -> Conversion:
    examination, companions = examine(adapter.base, trust), adapter.companions([])
    examination.refuse_damage()
    with stage.building("convert", [adapter.folder, adapter.base], overwrite, list(companions.carried)):
        absent = examination.inventory.absent()
        adapters.write_merged(adapter, companions, stage.result, HqqExtConfig(), absent, trust, None, "bfloat16")
        (stage.result / adapters.HISTORY).unlink()
    return Conversion(stage.out, [], 0.0, tuple(companions.left_behind), merged=adapter.name)


def _growth(source: Files, gguf: Path) -> str:
    before, after = sum(header.nbytes for header in source.headers.values()), gguf.stat().st_size
    if after <= _NOTABLE_GROWTH * before:
        return ""
    return (
        f"It has grown from {size(before)} to {size(after)}, as GGUF has no type as small that holds these codes. At "
        "that size, quantizing the base model straight to a .gguf file (--gguf-type) loses less."
    )


def _to_bfloat(model: PreTrainedModel) -> Rounding:
    rounding = Rounding()
    for name, module in packed_modules(model):
        exact = module.dense(torch.float32)
        rounding.add(name, exact, exact.bfloat16().float())
        module.dtype = torch.bfloat16
    model.dequantize()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16() if parameter.is_floating_point() else parameter.data
    for part in (model.config, *filter(None, (getattr(model.config, key) for key in model.config.sub_configs))):
        part.dtype = torch.bfloat16
    return rounding


def _to_format(model: PreTrainedModel, writer: type[Writer], requantize: bool) -> Rounding:
    modules = dict(packed_modules(model))
    sizes = [module.scheme.group_size if module.scheme.axis else None for module in modules.values()]
    common = math.gcd(*(size or 128 for size in sizes), *(module.packed_width for module in modules.values()))
    wanted = {
        name: writer.nearest_scheme(module.scheme, module.packed_width, common) for name, module in modules.items()
    }
    if refusal := refusal_for(model, writer, wanted):
        raise UnsupportedCheckpoint(f"Cannot convert: the {writer.name} format does not fit, as {refusal}.")
    inexact = [name for name, module in modules.items() if exactly(module.packed, wanted[name]) is None]
    if inexact and not requantize:
        raise UnsupportedCheckpoint(
            f"The {writer.name} format cannot hold {format_names(inexact, 3)} ({modules[inexact[0]].scheme}) exactly. "
            f"Ask to requantize, which adds error, or convert to {HqqExtCodec.name}."
        )
    rounding = Rounding()
    made: dict[torch.Tensor, Packed] = {}
    for name, module in modules.items():
        weight, before = exactly(module.packed, wanted[name]), dequantize(module.packed, torch.float32)
        if weight is None:
            weight = each_matrix(solve, before, wanted[name], module.dtype)
        rounding.add(name, before, dequantize(weight, torch.float32))
        if weight.scheme != module.scheme:
            weight = weight.replace(**workspace.current().spill(name, weight.tensors()))
        first = made.setdefault(module.packed.codes, module)  # an embedding and its head go on sharing
        module.store(weight if first is module else first.packed, module.dtype, module.backend)
    model.hf_quantizer.format = writer.name
    for name in MEASUREMENTS if inexact else ():
        model.hf_quantizer.facts.pop(name, None)
    return rounding
