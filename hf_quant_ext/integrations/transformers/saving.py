"""Wraps `save_pretrained`, to replace an older model safely and to write the model card. Other models pass through.

A quantizer is told neither the folder nor when a save ends, and these need both.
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

from ...checkpoints import gate, publishing, pushing
from ...checkpoints.card import write_card, write_pushed_card
from ...checkpoints.superseded import superseded
from ...nn import packed_modules
from ...utils import compat
from . import encoding, history

_DRAFT = ".hf-quant-ext-saving-"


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
    with contextlib.ExitStack() as stack:
        if model.should_save_on_this_rank(options.get("is_main_process", True)):
            if pushes := bool(options.get("push_to_hub")):
                options.setdefault("repo_id", Path(folder).absolute().name)
            Path(folder).mkdir(parents=True, exist_ok=True)
            stack.enter_context(publishing.locked(Path(folder)))
            folder = stack.enter_context(_replacing(model, Path(folder), options.get("variant"), pushes))
        stack.callback(encoding.end, model)
        return stock(model, folder, **options)


@contextlib.contextmanager
def _replacing(model: PreTrainedModel, out: Path, variant: str | None, pushes: bool) -> Iterator[Path]:
    """Gives a hidden folder to save into, and then moves what it holds into `out`."""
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
        gate.check_whole(folder, variant)
    except (OSError, ValueError):
        return False
    return True


def _publish(model: PreTrainedModel, draft: Path, out: Path, variant: str | None, trash: Path) -> None:
    gate.check_whole(draft, variant)
    replaced, misleading = superseded(out, draft, variant, str(out))
    if _is_ours(model):
        if (out / "README.md").is_file():
            shutil.copyfile(out / "README.md", draft / "README.md")
        write_card(model, draft, beside=out)
    publishing.seal(draft)
    publishing.publish(draft, out, replaced, misleading, trash)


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
