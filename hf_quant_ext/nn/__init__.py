"""Quantized modules. Each is the user's own module with its class changed, so hooks and references stay valid."""

from .expanding import ExpandingWeight, expanded
from .experts import QuantExperts
from .linear import QuantEmbedding
from .packed import Packed
from .swap import Slot, float_weight, make_dense, make_packed, packed_modules
