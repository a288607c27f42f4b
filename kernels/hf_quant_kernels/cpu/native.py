"""The C extension, and the numbers by which it knows things."""

import importlib
from typing import Any

from ..operands import FLOATS

# The enums of csrc/problem.h.
DTYPES = {dtype: number for number, dtype in enumerate(FLOATS)}
ZEROS = {"none": 0, "int": 1, "float": 2}
BLOCK = 32


def _load() -> tuple[Any, str]:
    try:
        return importlib.import_module("._native", __package__), ""
    except ModuleNotFoundError:
        return None, "its C extension was not built (install a C compiler, then reinstall hf-quant-ext)"
    except ImportError as error:
        return None, f"its C extension does not load ({error})"


extension, why_missing = _load()


def instruction_sets() -> tuple[str, ...]:
    """The code paths that this processor can run, fastest first."""
    return extension.instruction_sets() if extension else ()
