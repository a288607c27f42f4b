"""Imports a package that serves one feature, and is not installed with ours."""

import importlib
from typing import Any

_DISTRIBUTIONS = {"PIL": "pillow", "llama_cpp": "llama-cpp-python"}


def require(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        distribution = _DISTRIBUTIONS.get(package.partition(".")[0], package)
        raise ImportError(f"{purpose} needs {package} ({error}): pip install {distribution}") from None
