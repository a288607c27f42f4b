"""The `hf-quant-ext` command. Each command imports its work only when it runs, so `--help` needs no torch."""

import io
import os
import sys
import warnings
from typing import Any

from ..utils.messages import printable
from .commands import app


def _one_line(message: object) -> str:
    return printable(" ".join(str(message).split()))


def _show_warning(message: Any, *where: Any, **more: Any) -> None:
    print(f"warning: {_one_line(message)}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot show
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="hf-quant-ext", standalone_mode=False))
    except Exception as error:
        if os.environ.get("HF_QUANT_EXT_TRACEBACK"):
            raise
        if hasattr(error, "format_message"):  # a mistake in the arguments
            print(f"error: {_one_line(error.format_message())}", file=sys.stderr)
            sys.exit(2)
        is_named = type(error).__name__ in ("BackendError", "SafetensorError")  # by name, so that torch is not imported
        expected = is_named or isinstance(error, ValueError | OSError | ImportError)
        hint = "" if expected else f" ({type(error).__name__}; HF_QUANT_EXT_TRACEBACK=1 shows where)"
        print(f"error: {_one_line(error)}{hint}", file=sys.stderr)
        sys.exit(1)
