"""`save_pretrained` for our models. Other models pass straight through.

A quantizer is told neither the folder nor when a save ends. Replacing an older model safely needs both, and so does the
model card, so this wraps the method.
"""

import contextlib
import functools
import inspect
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from .. import modelfiles, publishing
from ..checkpoints.card import write_card, write_pushed_card
from ..checkpoints.files import Files
from ..checkpoints.writing import encode, floats, tie_flags
from ..formats import OUR_KEY
from ..nn import packed_modules

_DRAFT = ".hf-quant-ext-saving-"


def _quantizer(model: Any) -> Any:
    """Our quantizer, unless the model has none or is about to save only an adapter."""
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer if hasattr(quantizer, "prepared") and not getattr(model, "_hf_peft_config_loaded", False) else None


@contextlib.contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _save(stock: Any, model: Any, folder: Any, options: dict[str, Any]) -> Any:
    quantizer, packed = _quantizer(model), any(packed_modules(model))
    if quantizer is None:
        if packed and not getattr(model, "_hf_peft_config_loaded", False):
            raise ValueError(
                "This is part of a quantized model, or holds one. Save the model that from_pretrained returned."
            )
        return stock(model, folder, **options)
    if Path(folder).is_file():
        raise NotADirectoryError(f"{folder} is a file; a model is saved into a folder")
    if getattr(model.config, "distributed_config", None) is not None:
        raise ValueError("Each rank holds only a part of this model. Save it from a load without tensor parallelism.")
    if any(name.endswith(".base_layer") for name, _ in model.named_modules()):
        raise ValueError("This model has adapters attached. Save the PeftModel, or merge_and_unload() first.")
    write = _write_packed if packed else _write_expanded  # a merge may have left no layer quantized
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        return write(model, folder, stock, **options)
    if options.get("push_to_hub"):
        options.setdefault("repo_id", Path(folder).absolute().name)
    with _replacing(model, Path(folder), options.get("variant"), bool(options.get("push_to_hub"))) as draft:
        return write(model, draft, stock, **options)


def _write_packed(model: Any, folder: Any, stock: Any, **options: Any) -> Any:
    quantizer = model.hf_quantizer
    layout = quantizer.refresh(model, to_save=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_set(quantizer, "prepared", encode(model, layout)))
        stack.enter_context(_set(model, "_weight_conversions", []))  # the tensors have their stored names already
        for config in tie_flags(model.config) if layout.untie else ():
            stack.enter_context(_set(config, "tie_word_embeddings", False))
        return stock(model, folder, **options)


def _write_expanded(model: Any, folder: Any, stock: Any, **options: Any) -> Any:
    """Makes it a float model, and saves that with the tensors that it has carried."""
    quantizer = model.hf_quantizer
    quantizer.dequantize(model)
    if not quantizer.carried.tensors:
        return stock(model, folder, **options)
    options["state_dict"] = floats(model) | quantizer.carried.floats(model.dtype)
    with _set(model, "_weight_conversions", []):
        return stock(model, folder, **options)


@contextlib.contextmanager
def _replacing(model: Any, out: Path, variant: str | None, pushes: bool) -> Iterator[Path]:
    """Gives a hidden folder to save into, and then moves what it holds into `out`."""
    out.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=out))
    (draft := work / "new").mkdir()
    try:
        try:
            yield draft
        except Exception:
            if pushes and _is_whole(draft, variant):  # only the push failed
                _publish(model, draft, out, variant, work / "old")
            raise
        _publish(model, draft, out, variant, work / "old")
    finally:
        shutil.rmtree(work, ignore_errors=True)
    for left in out.glob(f"{_DRAFT}*"):  # by saves that were killed
        shutil.rmtree(left, ignore_errors=True)


def _is_whole(folder: Path, variant: str | None) -> bool:
    try:
        return bool(Files(modelfiles.weight_files(folder, variant)).headers)
    except (OSError, ValueError):
        return False


def _loading_config(folder: Path) -> dict[str, Any] | None:
    """What in config.json decides how weights are read."""
    if (config := modelfiles.config_in(folder)) is not None:
        config.pop("transformers_version", None)
        config.pop("dtype", None)
        if isinstance(config.get("quantization_config"), dict):
            config["quantization_config"].pop(OUR_KEY, None)
    return config


def _publish(model: Any, draft: Path, out: Path, variant: str | None, trash: Path) -> None:
    weights = modelfiles.variants(out)
    own = weights.pop(variant, [])
    others = [path for paths in weights.values() for path in paths]
    if _loading_config(out) in (None, _loading_config(draft)):
        others = []
    if others and variant is not None:
        raise FileExistsError(
            f"{out} holds {others[-1].name}, of another model. Variants share one config.json, and this one's would "
            "misread it. Save into another folder."
        )
    if _quantizer(model) is not None:
        if (out / "README.md").is_file():
            shutil.copyfile(out / "README.md", draft / "README.md")
        write_card(model, draft)
    # transformers never removes weights of an older format, and would fall back to them.
    older = [path for path in own if path.name.startswith("pytorch_model")]
    replaced = [path for path in (*own, out / "generation_config.json") if path not in older and path.exists()]
    publishing.seal(draft)
    publishing.publish(draft, out, replaced, older + others, trash)


def install() -> None:
    stock_save, stock_upload = PreTrainedModel.save_pretrained, PreTrainedModel._upload_modified_files
    save_names, upload_names = (list(inspect.signature(stock).parameters) for stock in (stock_save, stock_upload))

    @functools.wraps(stock_save)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        return _save(stock_save, self, save_directory, dict(**dict(zip(save_names[2:], args, strict=False)), **kwargs))

    @functools.wraps(stock_upload)
    def upload(self: Any, working_dir: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if _quantizer(self) is not None:
            given = dict(zip(upload_names[3:], args, strict=False)) | kwargs
            write_pushed_card(self, Path(working_dir), repo_id, given.get("token"), given.get("revision"))
        return stock_upload(self, working_dir, repo_id, *args, **kwargs)

    PreTrainedModel.save_pretrained, PreTrainedModel._upload_modified_files = save_pretrained, upload
