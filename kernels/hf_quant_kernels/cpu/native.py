"""The C extension, and the numbers by which it knows things. It exports them all, so none is written here."""

import ctypes
import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from ..weight import QuantizedWeight

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps all settings


def _parallel_for() -> int | None:
    """The address of the function in torch's stable C interface that runs work on its threads."""
    # On Unix, a search of torch's extension goes on into the libraries that it needs, wherever they are installed.
    library = Path(torch.__file__).with_name("lib") / "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value


def _load() -> tuple[Any, str]:
    try:
        module = importlib.import_module("._native", __package__)
        module.use_threads(_parallel_for())
        module.use_prefetch(module.known_prefetch() or module.PREFETCH_L1)
        return module, ""
    except ModuleNotFoundError:
        return None, "its C extension was not built (install a C compiler, then reinstall hf-quant-ext)"
    except (ImportError, OSError, AttributeError) as error:
        return None, f"its C extension does not load ({error})"


extension, why_missing = _load()


def _enum(prefix: str) -> dict[str, int]:
    names = [name for name in dir(extension) if name.startswith(prefix)]
    return {name.removeprefix(prefix).lower(): getattr(extension, name) for name in names}


OPS, NUMBERS, ZEROS = _enum("OP_"), _enum("NUMBER_"), _enum("ZEROS_")
PREFETCH_HINTS = _enum("PREFETCH_")
DTYPES = {torch.float32: extension.F32, torch.float16: extension.F16, torch.bfloat16: extension.BF16} if OPS else {}
# A program's small steps also compute on indices and masks.
STEP_DTYPES = DTYPES | {torch.int64: extension.I64, torch.bool: extension.BOOL8} if OPS else {}
# Weights can share a step if their descriptions agree from this word on.
JOINED_FROM = 8


def describe(weight: QuantizedWeight) -> list[int]:
    """The words that `problem_for` in csrc/problem.h reads."""
    scheme, (*stack, rows, width) = weight.scheme, weight.shape
    addresses = [
        0 if part is None else part.data_ptr() for part in (*weight.operands(), weight.order, weight.column_scales)
    ]
    own = [*addresses, rows, ZEROS[scheme.zero_point], DTYPES[weight.scales.dtype]]
    shared = [stack[0] if stack else 1, width, scheme.bits, scheme.group_size or width, NUMBERS[scheme.number]]
    return [*own, *shared, scheme.rounds_inputs, scheme.rotation or 0]


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor can run, fastest first."""
    return extension.instruction_sets() if extension else ()


def thread_count() -> int:
    """How many threads run the kernels, as counted by a trial."""
    wanted = torch.get_num_threads()
    return extension.count_threads(wanted) if extension else wanted


def release_threads() -> None:
    """Ends the calling thread's OpenMP workers, which start again when it needs them.

    Servers load on one thread and generate on another. With both threads' workers alive there are more than cores, so
    GNU OpenMP sleeps between steps where it would spin, and a small model decodes at half its speed.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT_PAUSE)
