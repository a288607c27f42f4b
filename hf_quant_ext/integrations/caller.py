"""What `from_pretrained` knows and does not tell its quantizer."""

import inspect
from typing import Any

_WANTED = ("cache_dir", "local_files_only", "token", "revision", "subfolder")


def download_arguments() -> dict[str, Any]:
    """Where the `from_pretrained` call that is under way finds its files. Outside of one, there are none."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "from_pretrained" and frame.f_globals["__name__"] == "transformers.modeling_utils":
            return {name: frame.f_locals["download_kwargs"][name] for name in _WANTED}
        frame = frame.f_back
    return {}
