"""Wraps `save_pretrained`, to replace an older model safely and to write the model card. Other models pass through.

A quantizer is told neither the folder nor when a save ends, and these need both.
"""

import functools
import inspect
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ...checkpoints import gate, publishing, pushing
from ...checkpoints.card.readme import write_card, write_pushed_card
from ...finetune import history
from ...nn import packed_modules
from ...utils import compat
from . import encoding


def _is_ours(model: PreTrainedModel) -> bool:
    """Whether it has our quantizer, and is not about to save only an adapter."""
    return history.our_quantizer(model) is not None and not getattr(model, compat.HAS_ADAPTER, False)


def _save(stock: Any, model: PreTrainedModel, folder: Any, options: dict[str, Any]) -> Any:
    if history.FORMER_QUANTIZER in vars(model) and "hf_quantizer" not in vars(model):
        with history.with_former_quantizer(model):  # which writes them
            return _save(stock, model, folder, options)
    if not _is_ours(model):
        if any(packed_modules(model)) and not getattr(model, compat.HAS_ADAPTER, False):
            raise ValueError(
                "This is part of a quantized model, or holds one. Save the model that from_pretrained returned."
            )
        result = stock(model, folder, **options)
        if getattr(model, compat.HAS_ADAPTER, False):
            history.note_base_of_adapters(model, Path(folder), ())
        return result
    if Path(folder).is_file():
        raise NotADirectoryError(f"{folder} is a file; a model is saved into a folder")
    encoding.check(model)  # before a folder or a repository is made
    try:
        if model.should_save_on_this_rank(options.get("is_main_process", True)):
            return _save_with_card(stock, model, Path(folder), options)
        return stock(model, folder, **options)
    finally:
        encoding.end(model)


def _save_with_card(stock: Any, model: PreTrainedModel, out: Path, options: dict[str, Any]) -> None:
    variant, failed_push = options.get("variant"), None
    if pushes := options.get("push_to_hub"):
        options.setdefault("repo_id", out.absolute().name)
    with publishing.drafting(out, variant) as draft:
        try:
            stock(model, draft, **options)
        except Exception as error:
            if not (pushes and _is_whole(draft, variant)):
                raise
            failed_push = error  # the local copy is still published
        encoding.end(model)
        if _is_ours(model):
            if draft != out and (out / "README.md").is_file():
                shutil.copyfile(out / "README.md", draft / "README.md")
            write_card(model, draft, beside=out)
    if failed_push is not None:
        raise failed_push


def _is_whole(folder: Path, variant: str | None) -> bool:
    try:
        gate.check_whole(folder, variant)
    except (OSError, ValueError):
        return False
    return True


def install() -> None:
    stock_save, stock_upload = PreTrainedModel.save_pretrained, getattr(PreTrainedModel, compat.UPLOAD)
    save_names, upload_names = (list(inspect.signature(stock).parameters) for stock in (stock_save, stock_upload))

    @functools.wraps(stock_save)
    def save_pretrained(self: PreTrainedModel, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        return _save(stock_save, self, save_directory, dict(**dict(zip(save_names[2:], args, strict=False)), **kwargs))

    @functools.wraps(stock_upload)
    def upload(self: PreTrainedModel, working_dir: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(self):
            return stock_upload(self, working_dir, repo_id, *args, **kwargs)
        given = dict(zip(upload_names[3:], args, strict=False)) | kwargs
        del given["files_timestamps"]  # every file of a draft is new
        write_pushed_card(self, Path(working_dir), repo_id, given.get("token"), given.get("revision"))
        return pushing.push(Path(working_dir), repo_id, **given)

    PreTrainedModel.save_pretrained = save_pretrained
    setattr(PreTrainedModel, compat.UPLOAD, upload)
