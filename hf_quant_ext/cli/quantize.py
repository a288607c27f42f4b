"""`quantize`: `from_pretrained` and `save_pretrained`, with finished layers held in files.

The source is mapped, not read, and each result is written out and mapped back, so neither takes memory of its own.
"""

import contextlib
import datetime
import hashlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from huggingface_hub import split_torch_state_dict_into_shards

from .. import __version__
from ..calibration.fallback import UncalibratedWarning
from ..checkpoints import modelfiles
from ..checkpoints.companions import Companions, companions_of, describe_left_behind
from ..config import METHODS, ExtConfig, serving
from ..config.data.sources import BUILTIN, SELF, digest
from ..config.gguf import GgufConfig
from ..exporters import GgufExporter
from ..formats import OUR_KEY, CheckpointError, reader_for
from ..integrations.transformers import history
from ..tools import adapters, folders
from ..tools.advice import Adviser
from ..tools.examination import Examination, examine
from ..tools.staging import FileStage, Stage
from ..tools.summary import summary
from ..utils import workspace
from ..utils.messages import format_names, printable, size
from ..utils.tables import print_table
from . import gguf
from .common import checked_device, print_advice

_DTYPES = ("bfloat16", "float16", "float32")
_FP4_METHODS = ("nvfp4", "mxfp4")
_WORDS = ("zero_point", "solver", "version", "activation_scheme", "weight_granularity", "effort", "gguf_type")


def _arguments(method: str, flags: dict[str, Any]) -> dict[str, Any]:
    arguments = {name: value.strip().lower() if name in _WORDS else value for name, value in flags.items()}
    for name in flags.keys() & {"modules_to_not_convert", "kv_cache_quant_targets"}:
        given = [flags[name]] if isinstance(flags[name], str) else flags[name]
        # A regular expression may hold commas of its own.
        arguments[name] = [part for item in given for part in ([item] if item.startswith("re:") else item.split(","))]
    if "overrides" in flags:
        try:
            arguments["overrides"] = json.loads(flags["overrides"])
        except ValueError as error:
            raise ValueError(f"--overrides is not valid JSON: {error}") from None
    if method == "awq":
        if "nbits" in arguments:
            arguments["bits"] = arguments.pop("nbits")
        if "zero_point" in arguments:
            arguments["zero_point"] = {"true": True, "false": False}.get(
                arguments["zero_point"], arguments["zero_point"]
            )
    return arguments


def _config(method: str | None, options: Path | None, flags: dict[str, Any]) -> tuple[ExtConfig, dict[str, str] | None]:
    """The config, and the serving properties if it came from those."""
    by_options = options is not None or (
        method is None and any(n.startswith(("OPTION_QUANTIZE", "OPTION_AWQ", "OPTION_FP8")) for n in os.environ)
    )
    if by_options and method is not None:
        raise ValueError("--options and --method both choose the method; give one")
    method = (method or "hqq").strip().lower()
    if "gguf_type" in flags:
        raise ValueError("--gguf-type needs an output that ends in .gguf")
    if method not in (choices := [name for name in METHODS if name != "fp4"] + list(_FP4_METHODS)):
        raise ValueError(f"--method must be one of {', '.join(choices)}, not {method!r}")
    arguments, given = _arguments(method, flags), method
    if method in _FP4_METHODS:
        method, arguments["format"] = "fp4", method
    if unknown := arguments.keys() - set((ExtConfig if by_options else METHODS[method]).arguments()):
        setter = "serving options (--options or OPTION_* variables)" if by_options else f"--method {given}"
        raise ValueError(f"--{min(unknown).replace('_', '-')} does not go with {setter}")
    if not by_options:
        return METHODS[method](**arguments), None
    properties = serving.read_properties(options)
    return serving.config_from_properties(properties, **arguments), properties


def _fingerprint(config: ExtConfig, sources: list[Path], *more: Any) -> str:
    """Everything that decides the tensors."""
    paths = [path for source in sources for path in sorted(source.resolve().iterdir()) if path.is_file()]
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    data = digest(config.calibration_data)
    facts = [__version__, torch.__version__, config.section(), files, data, *more]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class _Source(NamedTuple):
    folder: Path  # of the model, or of an adapter's base
    variant: str | None
    examination: Examination
    companions: Companions
    adapter: adapters.Adapter | None

    @property
    def inputs(self) -> list[Path]:
        return [self.folder, *([self.adapter.folder] if self.adapter else [])]

    @property
    def with_tokenizer(self) -> Path:
        return self.adapter.folder if self.adapter and self.adapter.has_tokenizer else self.folder


@contextlib.contextmanager
def _calibration_required() -> Iterator[None]:
    """A warning would scroll past in a long job, and leave a worse model with a status of 0."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UncalibratedWarning)
        try:
            yield
        except UncalibratedWarning as stopped:
            raise ValueError(f"{stopped} The same command resumes, and --effort fast does without.") from stopped


def _is_readable(stored: dict[str, Any]) -> bool:
    try:
        reader_for(stored)
    except CheckpointError:
        return False
    return True


def _find_source(
    name: str, revision: str | None, variant: str | None, base: str | None, trust: bool, private: list[Path]
) -> _Source:
    """`private` are the user's other inputs, which must not reach the output."""
    folder, adapter = folders.find_folder(name, revision, variant, or_adapter=True), None
    if modelfiles.is_adapter(folder):
        adapter = adapters.find_adapter(name, folder, base, variant)
        folder = adapter.base
    elif base is not None:
        raise ValueError(f"--base names the base model of an adapter, and {name} is a whole model")
    elif stored := folders.quantization_config(folder):
        known = stored.get(OUR_KEY, {}).get("base_model")
        hint = " The convert command rewrites it in another format." if _is_readable(stored) else ""
        raise ValueError(f"{name} is quantized already. Use its base model{f', {known}' if known else ''}.{hint}")
    modelfiles.check_no_adapter(str(folder) if adapter else name, folder)
    examination = examine(folder, trust, variant)
    examination.refuse_damage()
    companions = adapter.companions(private) if adapter else companions_of(folder, private)
    return _Source(folder, variant, examination, companions, adapter)


def run(
    model: str,
    out: Path,
    device: str,
    max_shard_size: str,
    overwrite: bool,
    trust_remote_code: bool,
    method: str | None = None,
    options: Path | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    variant: str | None = None,
    base: str | None = None,
    **flags: Any,
) -> None:
    if gguf.is_wanted(out):
        given = {name: value for name, value in (("method", method), ("options", options)) if value is not None}
        config: ExtConfig = gguf.config_from(_arguments("", flags | given))
        stage: Stage = FileStage(out)
        properties = None
    else:
        (config, properties), stage = _config(method, options, flags), Stage(out)
    if dtype is not None and (dtype := dtype.lower()) not in _DTYPES:
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    try:
        split_torch_state_dict_into_shards({}, max_shard_size=max_shard_size)  # now, and not at the end
    except ValueError:
        raise ValueError(f"--max-shard-size must be a size such as 2GB, not {max_shard_size!r}") from None
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = checked_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
    if ranks > 1 and config.calibrates:
        why = "Calibration goes block by block, so rank 0 does all the work"
        print(f"{why} (this is rank {rank}). Without data, --effort fast is shared among ranks.", file=sys.stderr)
        if rank:
            return
        ranks = 1
    inputs = [
        Path(path) for path in (model, options, flags.get("calibration_data")) if path not in (None, SELF, BUILTIN)
    ]
    if not stage.folder.exists():
        stage.check(inputs, overwrite)  # before any download
    source = _find_source(model, revision, variant, base, trust_remote_code, private=inputs[1:])
    if source.adapter and ranks > 1:
        raise ValueError("An adapter is merged by one process. Run this without torchrun.")
    # This refuses a family or a tokenizer that llama.cpp lacks, before the work.
    exporter = (
        GgufExporter(source.examination.model, source.with_tokenizer, trust_remote_code)
        if gguf.is_wanted(out)
        else None
    )

    def load(part: int, parts: int) -> Any:
        space = workspace.FolderWorkspace(stage.pieces, part, parts, dtype is not None)
        with workspace.using(space), _calibration_required():
            return folders.load(
                source.folder,
                trust_remote_code,
                source.variant,
                quantization_config=config,
                dtype=dtype or "auto",
                device_map=device,
            )

    def share_the_work() -> None:
        dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))
        dist.barrier()  # rank 0 has prepared the folder
        if not stage.pieces.is_dir():
            raise FileNotFoundError(
                f"rank {rank} cannot see {stage.folder}; OUT must be on a disk that all ranks share"
            )
        load(rank, ranks)
        dist.barrier()
        dist.destroy_process_group()

    if rank:
        share_the_work()
        return
    settings = _fingerprint(config, source.inputs, dtype, variant, device.split(":")[0])
    written = [*source.companions.carried, *([] if properties is None else [Path("serving.properties")])]
    with stage.building(settings, [*inputs, *source.inputs], overwrite, written) as resumes:
        if resumes:
            print(f"Resuming from the finished layers in {stage.folder}.", file=sys.stderr)
        if ranks > 1:
            share_the_work()
        facts, original = None, source
        if source.adapter:
            merged, absent = stage.pieces / "merged", source.examination.inventory.absent()
            facts = adapters.write_merged(
                source.adapter, source.companions, merged, config, absent, trust_remote_code, variant, dtype
            )
            source = _find_source(str(merged), None, None, None, trust_remote_code, private=[])
            if exporter is not None:  # the adapter may have changed the vocabulary and the end tokens
                exporter = GgufExporter(source.examination.model, source.folder, trust_remote_code)
        quantized = load(0, 1)
        if facts is not None:
            stored = folders.quantization_config(original.folder)
            quantized.hf_quantizer.carried = original.examination.inventory.carried(stored)
            history.record(quantized, facts)
        source.examination.leave_out_absent(quantized)
        if exporter is not None and isinstance(config, GgufConfig):
            gguf.write(quantized, config, exporter, stage.draft, folders.short_name(model))
        else:
            _save(quantized, source, stage, max_shard_size, properties)
            examine(stage.result, trust_remote_code).refuse_damage()
    source_bytes = sum(header.nbytes for header in source.examination.files.headers.values())
    if exporter is not None and isinstance(config, GgufConfig):
        gguf.report(quantized, config, exporter, out, source_bytes)
    else:
        allowed = set((config if properties is None else ExtConfig).arguments())
        _report(quantized, source, out, source_bytes, allowed)
        if original.companions.left_behind:
            print(describe_left_behind(original.companions.left_behind))


def _save(model: Any, source: _Source, stage: Stage, max_shard_size: str, properties: dict[str, str] | None) -> None:
    source.companions.copy_to(stage.result)
    stage.keep_card()
    with workspace.using(workspace.FolderWorkspace(stage.pieces)):
        model.save_pretrained(stage.result, max_shard_size=max_shard_size)
    if properties is not None:
        stored = model.hf_quantizer.quantization_config.stored["quant_method"]
        (stage.result / "serving.properties").write_text(serving.output_properties(properties, stored), "utf-8")


def _report(quantized: Any, source: _Source, out: Path, source_bytes: int, allowed: set[str]) -> None:
    """`allowed` are the arguments that advice may name."""
    stored = quantized.hf_quantizer.quantization_config.stored["quant_method"]
    report, out_bytes = (
        summary(quantized),
        sum(path.stat().st_size for path in modelfiles.weight_files(out.expanduser())),
    )
    print_table([(what, format_names(names, 4)) for what, names in report.grouped().items()], ["stored as", "layers"])
    for note in report.notes:
        print(printable(note))
    print(
        f"Wrote {out} as {stored}: {size(source_bytes)} to {size(out_bytes)} ({out_bytes / source_bytes:.0%}), "
        f"{report.bits_per_weight:.2f} bits a quantized weight."
    )
    adviser = Adviser(quantized, source.examination.model)
    advice = [*adviser.to_lose_less()[:2], *adviser.to_shrink()]
    print_advice("What would improve it:", [item for item in advice if item.arguments.keys() <= allowed])
