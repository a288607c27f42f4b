"""Imports a package that serves one feature, and is not installed with ours."""

import importlib
from typing import Any


def require(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        distribution = "pillow" if package.startswith("PIL") else package
        raise ImportError(f"{purpose} needs {package} ({error}): pip install {distribution}") from None
