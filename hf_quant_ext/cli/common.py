"""What several commands need."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from ..evaluation.advice import Advice
from ..utils.messages import printable


def checked_device(name: str | None) -> str:
    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(1, device=name)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name} cannot be used here: {str(error).splitlines()[0][:120]}") from None
    return name


def tokenizer_of(folders: list[Path | str], trust_remote_code: bool) -> Any:
    """From the first that has one."""
    for folder in folders:
        if isinstance(folder, str) or any(
            (folder / name).exists() for name in ("tokenizer_config.json", "tokenizer.json")
        ):
            return AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust_remote_code)
    raise FileNotFoundError(
        f"{folders[0]} has no tokenizer. Save the base model's there with tokenizer.save_pretrained."
    )


def print_advice(heading: str, advice: list[Advice]) -> None:
    """Not as a table, which would fold the flags where they could no longer be pasted."""
    if advice:
        print(heading)
    for item in advice:
        print(printable(f"  {item.flags}  # {item.effect}"))
