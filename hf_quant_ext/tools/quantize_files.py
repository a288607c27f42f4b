"""The `quantize` command's work: `from_pretrained` and `save_pretrained`, with finished layers held in files.

The source is mapped, not read, and each result is written out and mapped back, so neither takes memory of its own.
"""

import contextlib
import dataclasses
import hashlib
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from .. import __version__
from ..checkpoints import folders, gate, modelfiles
from ..checkpoints.companions import Companions, companions_of
from ..checkpoints.examination import Examination, examine
from ..checkpoints.gguf_file import parts_of
from ..checkpoints.staging import FileStage, Stage
from ..config import ExtConfig, serving
from ..config.gguf import GgufConfig
from ..data.sources import digest
from ..exporters import Exporter, GgufExporter, MlxExporter, TemplateExporter
from ..finetune import adapters, history
from ..formats import codecs
from ..utils import workspace
from ..utils.errors import UncalibratedWarning, WrongTemplate
from ..utils.ranks import Ranks, joined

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
    to: str | None  # the exporter's name
    like: Path | None

    @property
    def templates(self) -> list[Path]:
        return parts_of(self.like.expanduser()) if self.like else []


class Result(NamedTuple):
    model: PreTrainedModel
    source: Examination
    left_behind: list[str]
    exporter: Exporter | None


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


@contextlib.contextmanager
def _without_resuming(stage: Stage) -> Iterator[None]:
    """The same inputs would be refused again, so the floats that wait in the stage would only fill the disk."""
    try:
        yield
    except WrongTemplate:
        for piece in stage.pieces.iterdir():
            piece.unlink(missing_ok=True)
        raise


def _find_source(request: Request) -> _Source:
    name, variant = request.model, request.variant
    folder, adapter = folders.find_folder(name, request.revision, variant, or_adapter=True), None
    if modelfiles.is_adapter(folder):
        adapter = adapters.find_adapter(name, folder, request.base, variant)
        folder = adapter.base
    elif request.base is not None:
        raise ValueError(f"--base names the base model of an adapter, and {name} is a whole model")
    elif (stored := folders.quantization_config(folder)) and str(stored.get("quant_method")).lower() not in codecs():
        kind = stored.get("quant_method")
        raise ValueError(f"{name} is quantized already, as {kind!r}, which we do not read. Use its base model.")
    modelfiles.check_no_adapter(str(folder) if adapter else name, folder)
    examination = examine(folder, request.trust_remote_code, variant)
    examination.refuse_damage()
    companions = adapter.companions(request.private) if adapter else companions_of(folder, request.private)
    return _Source(folder, examination, companions, adapter)


def _settings(request: Request) -> str:
    """All but the source that decides the tensors."""
    settings = request.config.section(), request.dtype, request.variant, request.device.split(":")[0]
    return json.dumps([__version__, torch.__version__, settings, digest(request.config.calibration_data)])


def _fingerprint(request: Request, source: _Source) -> str:
    """Finished layers are used again only while it stays the same."""
    paths = [path for folder in source.inputs for path in sorted(folder.resolve().iterdir()) if path.is_file()]
    paths += map(Path.resolve, request.templates)
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(json.dumps([_settings(request), files]).encode()).hexdigest()


def _load(request: Request, source: _Source, space: workspace.Workspace) -> PreTrainedModel:
    """Solves the layers that the workspace does not have yet."""
    options = {"quantization_config": request.config, "dtype": request.dtype or "auto", "device_map": request.device}
    with workspace.using(space), _calibration_required():
        return folders.load(source.folder, request.trust_remote_code, request.variant, **options)


def _solve(request: Request, source: _Source, stage: Stage, ranks: Ranks) -> PreTrainedModel | None:
    """The model, unless each rank has only its own layers, which are then all in the stage."""
    holds_floats = request.dtype is not None
    if ranks.count > 1 and request.config.calibrates:
        return _load(request, source, workspace.SharedWorkspace(stage.pieces, ranks, holds_floats))
    model = _load(request, source, workspace.FolderWorkspace(stage.pieces, ranks.rank, ranks.count, holds_floats))
    return model if ranks.count == 1 else None


def _meet(ranks: Ranks, stage: Stage, settings: str) -> None:
    """Waits for rank 0 to prepare the folder."""
    if len(set(ranks.gather(settings))) > 1:
        raise ValueError("The ranks differ in their settings, their data, or their release of hf-quant-ext or torch.")
    if not stage.pieces.is_dir():
        raise FileNotFoundError(f"rank {ranks.rank} cannot see {stage.folder}; OUT must be on a disk that all share")


def _merged(request: Request, source: _Source, stage: Stage, ranks: Ranks) -> tuple[Request, dict[str, Any]]:
    """An adapter is first merged into a float checkpoint. Returns the request for that, and what to record."""
    folder, adapter, absent = stage.pieces / "merged", source.adapter, source.examination.inventory.absent()
    assert adapter is not None
    loading = request.trust_remote_code, request.variant, request.dtype
    record = ranks.from_rank(
        0, lambda: adapters.write_merged(adapter, source.companions, folder, request.config, absent, *loading)
    )
    return dataclasses.replace(request, model=str(folder), revision=None, variant=None, base=None, private=[]), record


def _exporter(request: Request, source: _Source) -> Exporter | None:
    """Refuses what the runtime could not take, as far as headers show it."""
    config, given = request.config, (source.examination.model, source.with_tokenizer, request.trust_remote_code)
    if not isinstance(config, GgufConfig):
        return MlxExporter(*given, config) if request.to else None
    if request.like is None:
        return GgufExporter(*given, config)
    if source.adapter:
        raise ValueError(
            f"--like needs the float GGUF of the fine-tune itself. Run `hf-quant-ext convert {request.model} merged "
            "--to bf16` and `python convert_hf_to_gguf.py merged --outtype bf16 --outfile float.gguf`, and "
            "quantize that folder."
        )
    return TemplateExporter(request.like, source.folder, config)


def _export(request: Request, model: PreTrainedModel, source: _Source, exporter: Exporter, stage: Stage) -> None:
    gate.check_finite(model)
    if exporter.suffix is None:
        source.companions.copy_to(stage.result)
    with workspace.using(workspace.FolderWorkspace(stage.pieces)):
        exporter.write(model, stage.draft, folders.short_name(request.model), requantize=False)
    if (most := request.config.max_size) and (found := stage.draft.stat().st_size) > most:
        raise ValueError(f"max_size={most} was missed, with {found} bytes: the checkpoint is not as its config says.")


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
    stage = FileStage(request.out) if isinstance(request.config, GgufConfig) else Stage(request.out)
    inputs = [Path(request.model), *request.private, *request.templates]
    if not stage.folder.exists():
        stage.check(inputs, request.overwrite)  # before any download
    source = given = _find_source(request)
    exporter, solving, record = _exporter(request, source), request, None
    written = [*source.companions.carried, *([] if request.properties is None else [Path(_PROPERTIES)])]
    with contextlib.ExitStack() as building:
        with joined() as ranks:
            if ranks.rank == 0:
                arguments = _fingerprint(request, source), [*inputs, *source.inputs], request.overwrite, written
                if building.enter_context(stage.building(*arguments)):
                    print(f"Resuming from the finished layers in {stage.folder}.", file=sys.stderr)
            _meet(ranks, stage, _settings(request))
            if given.adapter:
                solving, record = _merged(request, given, stage, ranks)
                source = _find_source(solving)
                exporter = _exporter(request, source)  # the adapter may have changed the vocabulary and the end tokens
            if ranks.rank:  # it would only repeat what the first one says
                warnings.simplefilter("ignore")
                logging.disable_progress_bar()
            with _without_resuming(stage):
                model = _solve(solving, source, stage, ranks)
        if ranks.rank:
            return None
        if model is None:
            model = _load(solving, source, workspace.FolderWorkspace(stage.pieces, holds_floats=bool(request.dtype)))
        if record is not None:
            model.hf_quantizer.carried = given.examination.inventory.carried(folders.quantization_config(given.folder))
            history.record(model, record)
        source.examination.leave_out_absent(model)
        if exporter is None:
            _write_folder(request, model, source, stage)
        else:
            _export(request, model, source, exporter, stage)
    return Result(model, source.examination, given.companions.left_behind, exporter)
