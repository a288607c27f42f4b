"""Quantize any Hugging Face model in one call.

Importing the package teaches transformers our checkpoints. It does not import torch, so the command line starts fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .integrations import registration

if TYPE_CHECKING:
    from .configs import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig
    from .conversion import convert
    from .integrations.kv_cache import Fp8Cache
    from .integrations.registration import enable
    from .report import set_backend, summary
    from .serving import config_from_options

__version__ = "0.1.0"
__all__ = [
    "AwqExtConfig",
    "Fp8Cache",
    "Fp8ExtConfig",
    "HqqExtConfig",
    "W8A8ExtConfig",
    "config_from_options",
    "convert",
    "enable",
    "set_backend",
    "summary",
]
_HOMES = {
    "Fp8Cache": ".integrations.kv_cache",
    "config_from_options": ".serving",
    "convert": ".conversion",
    "enable": ".integrations.registration",
    "set_backend": ".report",
    "summary": ".report",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, ".configs"), __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


registration.install()
