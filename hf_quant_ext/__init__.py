"""Quantize any Hugging Face model in one call.

Importing the package teaches transformers our checkpoints. It does not import torch, so the command line starts fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .integrations import hooks

if TYPE_CHECKING:
    from hf_quant_kernels import BackendError

    from .config import AwqExtConfig, Fp4ExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig
    from .config.serving import config_from_options
    from .formats import CheckpointError
    from .integrations.transformers.kv_cache import Fp8Cache
    from .integrations.transformers.registration import enable
    from .model.backends import set_backend
    from .model.report import Summary
    from .tools.convert import convert
    from .tools.quantize import quantize
    from .tools.summary import summary

__version__ = "0.1.0"
__all__ = [
    "AwqExtConfig",
    "BackendError",
    "CheckpointError",
    "Fp4ExtConfig",
    "Fp8Cache",
    "Fp8ExtConfig",
    "HqqExtConfig",
    "Summary",
    "W8A8ExtConfig",
    "config_from_options",
    "convert",
    "enable",
    "quantize",
    "set_backend",
    "summary",
]
_HOMES = {
    "BackendError": "hf_quant_kernels",
    "CheckpointError": ".formats",
    "Fp8Cache": ".integrations.transformers.kv_cache",
    "Summary": ".model.report",
    "config_from_options": ".config.serving",
    "convert": ".tools.convert",
    "enable": ".integrations.transformers.registration",
    "quantize": ".tools.quantize",
    "set_backend": ".model.backends",
    "summary": ".tools.summary",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, ".config"), __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


hooks.install()
