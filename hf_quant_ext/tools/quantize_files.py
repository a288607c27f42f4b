"""The `quantize` command's work: `from_pretrained` and `save_pretrained`, with finished layers held in files.

The source is mapped, not read, and each result is written out and mapped back, so neither takes memory of its own.
"""

import contextlib
import dataclasses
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
from transformers import PreTrainedModel

from .. import __version__
from ..checkpoints import folders, gate, modelfiles
from ..checkpoints.companions import Companions, companions_of
from ..checkpoints.examination import Examination, examine
from ..checkpoints.staging import FileStage, Stage
from ..config import ExtConfig, serving
from ..config.gguf import GgufConfig, fitted
from ..data.sources import digest
from ..exporters import GgufExporter
from ..exporters.base import is_tied
from ..exporters.gguf.blocks import BLOCK
from ..finetune import adapters, history
from ..formats import OUR_KEY, CheckpointError, reader_for
from ..nn import Slot, float_weight, make_packed
from ..utils import workspace
from ..utils.errors import UncalibratedWarning

_PROPERTIES = "serving.properties"


@dataclasses.dataclass(frozen=True)
class Request:
    """The fields are the command's flags."""

    model: str
    out: Path
    config: ExtConfig
    device: str
    max_shard_size: str
    overwrite: bool
    trust_remote_code: bool
    dtype: str | None
    revision: str | None
    variant: str | None
    base: str | None
    private: list[Path]  # the user's other inputs, which must not reach the output
    properties: dict[str, str] | None  # the serving options that the config came from


class Result(NamedTuple):
    model: PreTrainedModel
    source: Examination
    left_behind: list[str]
    exporter: GgufExporter | None


class _Source(NamedTuple):
    folder: Path  # of the model, or of an adapter's base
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


def _find_source(request: Request) -> _Source:
    name, variant = request.model, request.variant
    folder, adapter = folders.find_folder(name, request.revision, variant, or_adapter=True), None
    if modelfiles.is_adapter(folder):
        adapter = adapters.find_adapter(name, folder, request.base, variant)
        folder = adapter.base
    elif request.base is not None:
        raise ValueError(f"--base names the base model of an adapter, and {name} is a whole model")
    elif stored := folders.quantization_config(folder):
        known = stored.get(OUR_KEY, {}).get("base_model")
        hint = " The convert command rewrites it in another format." if _is_readable(stored) else ""
        raise ValueError(f"{name} is quantized already. Use its base model{f', {known}' if known else ''}.{hint}")
    modelfiles.check_no_adapter(str(folder) if adapter else name, folder)
    examination = examine(folder, request.trust_remote_code, variant)
    examination.refuse_damage()
    companions = adapter.companions(request.private) if adapter else companions_of(folder, request.private)
    return _Source(folder, examination, companions, adapter)


def _fingerprint(request: Request, source: _Source) -> str:
    """Of everything that decides the tensors. Finished layers are used again only while it stays the same."""
    paths = [path for folder in source.inputs for path in sorted(folder.resolve().iterdir()) if path.is_file()]
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    settings = request.config.section(), request.dtype, request.variant, request.device.split(":")[0]
    everything = __version__, torch.__version__, settings, files, digest(request.config.calibration_data)
    return hashlib.sha256(json.dumps(everything).encode()).hexdigest()


def _load(request: Request, source: _Source, stage: Stage, rank: int = 0, ranks: int = 1) -> PreTrainedModel:
    """Solves this rank's share of the layers that the stage does not have yet."""
    options = {"quantization_config": request.config, "dtype": request.dtype or "auto", "device_map": request.device}
    space = workspace.FolderWorkspace(stage.pieces, rank, ranks, holds_floats=request.dtype is not None)
    with workspace.using(space), _calibration_required():
        return folders.load(source.folder, request.trust_remote_code, request.variant, **options)


def _solve_share(request: Request, source: _Source, stage: Stage, rank: int, ranks: int) -> None:
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))
    dist.barrier()  # rank 0 has prepared the folder
    if not stage.pieces.is_dir():
        raise FileNotFoundError(f"rank {rank} cannot see {stage.folder}; OUT must be on a disk that all ranks share")
    _load(request, source, stage, rank, ranks)
    dist.barrier()
    dist.destroy_process_group()


def _load_merged(request: Request, source: _Source, stage: Stage) -> tuple[PreTrainedModel, _Source]:
    """An adapter is first merged into a float checkpoint. Returns the quantized model, and that as its source."""
    assert source.adapter is not None
    folder, inventory = stage.pieces / "merged", source.examination.inventory
    loading = request.trust_remote_code, request.variant, request.dtype
    record = adapters.write_merged(
        source.adapter, source.companions, folder, request.config, inventory.absent(), *loading
    )
    request = dataclasses.replace(request, model=str(folder), revision=None, variant=None, base=None, private=[])
    model = _load(request, merged := _find_source(request), stage)
    model.hf_quantizer.carried = inventory.carried(folders.quantization_config(source.folder))
    history.record(model, record)
    return model, merged


def _exporter(request: Request, source: _Source) -> GgufExporter | None:
    """Refuses a family or a tokenizer that llama.cpp lacks."""
    if not isinstance(request.config, GgufConfig):
        return None
    return GgufExporter(source.examination.model, source.with_tokenizer, request.trust_remote_code)


def _write_gguf(request: Request, model: PreTrainedModel, exporter: GgufExporter, path: Path) -> None:
    config, slot = request.config, Slot(model.get_input_embeddings())
    is_kept = any("embed_tokens" in pattern for pattern in config.modules_to_not_convert)
    if not (is_tied(model) or is_kept) and (dense := float_weight(slot)).shape[1] % BLOCK == 0:
        weight = config.recipe().solver.solve(dense, fitted(config.scheme({}), dense.shape[1]), dense.dtype, None)
        make_packed(slot, weight, dense.dtype, config.backend)
        slot.module.source = "own"
    gate.check_finite(model)
    exporter.write(model, path, folders.short_name(request.model), requantize=False)


def _write_folder(request: Request, model: PreTrainedModel, source: _Source, stage: Stage) -> None:
    source.companions.copy_to(stage.result)
    stage.keep_card()
    with workspace.using(workspace.FolderWorkspace(stage.pieces)):
        model.save_pretrained(stage.result, max_shard_size=request.max_shard_size)
    if request.properties is not None:
        stored = model.hf_quantizer.quantization_config.stored["quant_method"]
        (stage.result / _PROPERTIES).write_text(serving.output_properties(request.properties, stored), "utf-8")
    examine(stage.result, request.trust_remote_code).refuse_damage()


def quantize_files(request: Request) -> Result | None:
    """None on every rank but the first."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1 and request.config.calibrates:
        why = "Calibration goes block by block, so rank 0 does all the work"
        print(f"{why} (this is rank {rank}). Without data, --effort fast is shared among ranks.", file=sys.stderr)
        if rank:
            return None
        ranks = 1
    stage = FileStage(request.out) if isinstance(request.config, GgufConfig) else Stage(request.out)
    inputs = [Path(request.model), *request.private]
    if not stage.folder.exists():
        stage.check(inputs, request.overwrite)  # before any download
    source = _find_source(request)
    if source.adapter and ranks > 1:
        raise ValueError("An adapter is merged by one process. Run this without torchrun.")
    exporter, left_behind = _exporter(request, source), source.companions.left_behind
    if rank:
        _solve_share(request, source, stage, rank, ranks)
        return None
    written = [*source.companions.carried, *([] if request.properties is None else [Path(_PROPERTIES)])]
    with stage.building(
        _fingerprint(request, source), [*inputs, *source.inputs], request.overwrite, written
    ) as resumes:
        if resumes:
            print(f"Resuming from the finished layers in {stage.folder}.", file=sys.stderr)
        if ranks > 1:
            _solve_share(request, source, stage, rank, ranks)
        if source.adapter:
            model, source = _load_merged(request, source, stage)
            exporter = _exporter(request, source)  # the adapter may have changed the vocabulary and the end tokens
        else:
            model = _load(request, source, stage)
        source.examination.leave_out_absent(model)
        if exporter is None:
            _write_folder(request, model, source, stage)
        else:
            _write_gguf(request, model, exporter, stage.draft)
    return Result(model, source.examination, left_behind, exporter)
