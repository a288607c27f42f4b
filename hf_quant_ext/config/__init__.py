"""What the user asks for. This loads before transformers' models can, so it does not import `selection`."""

from .base import METHODS, ExtConfig, ImportedConfig, register_method
from .methods import AwqExtConfig, Fp4ExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig
from .trellis import TrellisExtConfig
