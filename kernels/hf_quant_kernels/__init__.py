"""Matmul kernels for packed weights. Internal to hf-quant-ext: these names may change between releases."""

from .dispatch import BACKENDS, check_backend, choose
from .faults import BackendError
from .numbers import NUMBER_FORMATS, NumberFormat
from .ops import bind, experts, is_recorded, linear, prepare, route
from .reference import dequantize, dequantize_rows
from .scheme import Scheme
from .weight import QuantizedWeight
