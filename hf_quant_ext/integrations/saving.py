"""`save_pretrained` for our models. Other models pass straight through.

A quantizer is told neither the folder nor when a save ends, and the model card needs both, so this wraps the method.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..checkpoints.card import write_card
from ..checkpoints.writing import encode, tie_flags
from ..nn import packed_modules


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


def _save(stock: Any, model: Any, folder: Any, *args: Any, **kwargs: Any) -> Any:
    quantizer, packed = _quantizer(model), any(packed_modules(model))
    if quantizer is None:
        if packed and not getattr(model, "_hf_peft_config_loaded", False):
            raise ValueError(
                "This is part of a quantized model, or holds one. Save the model that from_pretrained returned."
            )
        return stock(model, folder, *args, **kwargs)
    if Path(folder).is_file():
        raise NotADirectoryError(f"{folder} is a file; a model is saved into a folder")
    if getattr(model.config, "distributed_config", None) is not None:
        raise ValueError("Each rank holds only a part of this model. Save it from a load without tensor parallelism.")
    if any(name.endswith(".base_layer") for name, _ in model.named_modules()):
        raise ValueError("This model has adapters attached. Save the PeftModel, or merge_and_unload() first.")
    if not packed:  # a merge left no layer quantized
        quantizer.dequantize(model)
        return stock(model, folder, *args, **kwargs)
    layout = quantizer.refresh(model, to_save=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_set(quantizer, "prepared", encode(model, layout)))
        stack.enter_context(_set(model, "_weight_conversions", []))  # the tensors have their stored names already
        for config in tie_flags(model.config) if layout.untie else ():
            stack.enter_context(_set(config, "tie_word_embeddings", False))
        result = stock(model, folder, *args, **kwargs)
    if kwargs.get("is_main_process", args[0] if args else True) and not kwargs.get("push_to_hub"):
        write_card(model, Path(folder))
    return result


def install() -> None:
    stock_save, stock_upload = PreTrainedModel.save_pretrained, PreTrainedModel._upload_modified_files

    @functools.wraps(stock_save)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        return _save(stock_save, self, save_directory, *args, **kwargs)

    @functools.wraps(stock_upload)
    def upload(self: Any, working_dir: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        # By now transformers has replaced README.md with the repository's own.
        if _quantizer(self) is not None:
            write_card(self, Path(working_dir), repo_id)
        return stock_upload(self, working_dir, repo_id, *args, **kwargs)

    PreTrainedModel.save_pretrained, PreTrainedModel._upload_modified_files = save_pretrained, upload
