"""Matmul kernels for packed weights. Internal to hf-quant-ext: these names may change between releases."""

from .dispatch import BACKENDS, check_backend, choose
from .faults import BackendError
from .ops import bind, experts, is_recorded, linear, prepare, route
from .reference import dequantize, dequantize_rows
from .weight import QuantizedWeight, Scheme

__all__ = [
    "BACKENDS",
    "BackendError",
    "QuantizedWeight",
    "Scheme",
    "bind",
    "check_backend",
    "choose",
    "dequantize",
    "dequantize_rows",
    "experts",
    "is_recorded",
    "linear",
    "prepare",
    "route",
]
