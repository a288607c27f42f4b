"""Tables of plain text."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .messages import printable


def format_table(rows: Iterable[Iterable[object]], header: Sequence[str] = (), width: int = 10_000) -> str:
    """Cells fold where a line would pass `width`."""
    cells = [[Text(printable(cell)) for cell in row] for row in rows]  # Text, so that nothing is markup
    table = Table(box=None, show_header=bool(header), pad_edge=False)
    for name in header or [""] * len(cells[0]):
        table.add_column(name, overflow="fold")
    for row in cells:
        table.add_row(*row)
    lines = Console(width=width).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def print_table(rows: Iterable[Iterable[object]], header: Sequence[str] = ()) -> None:
    print(format_table(rows, header, shutil.get_terminal_size().columns if sys.stdout.isatty() else 200), flush=True)
