"""What several commands need."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoTokenizer

from ..messages import printable


def print_table(rows: Iterable[Iterable[object]], header: Iterable[str] = ()) -> None:
    names, cells = (
        list(header),
        [[Text(printable(cell)) for cell in row] for row in rows],
    )  # Text, so that nothing is markup
    table = Table(box=None, show_header=bool(names), pad_edge=False)
    for name in names or [""] * len(cells[0]):
        table.add_column(name, overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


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
