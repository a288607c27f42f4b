"""The block types of llama.cpp that we solve for."""

from typing import NamedTuple

from hf_quant_kernels import Scheme

BLOCK, SUPER_BLOCK = 32, 256
SMALLEST_HALF = 2.0**-24


class GgmlType(NamedTuple):
    name: str  # in gguf.GGMLQuantizationType
    scheme: Scheme
    bits: float  # a weight, with its share of the scales
    error: float  # our search's squared error on a normal distribution, as a share of its variance
    # In a super-block, each group's scale and minimum is one float16 times an integer up to this. 0: it has none.
    largest_multiple: int = 0

    def nbytes(self, weights: int) -> int:
        return int(weights * self.bits) // 8

    @property
    def block_size(self) -> int:
        """On a CPU, llama.cpp also rounds the inputs to 8 bits, with one scale for so many."""
        return SUPER_BLOCK if self.largest_multiple else BLOCK

    def divides(self, width: int) -> bool:
        return width % self.block_size == 0


Q2_K = GgmlType("Q2_K", Scheme(2, 16, 1, "float"), 2.625, 0.072, 15)
Q3_K = GgmlType("Q3_K", Scheme(3, 16, 1, "none"), 3.4375, 0.021, 31)
IQ4_XS = GgmlType("IQ4_XS", Scheme(4, 32, 1, "none", "iq4_xs"), 4.25, 0.0058, 31)
Q4_0 = GgmlType("Q4_0", Scheme(4, 32, 1, "none"), 4.5, 0.0065)
IQ4_NL = GgmlType("IQ4_NL", Scheme(4, 32, 1, "none", "iq4_nl"), 4.5, 0.0057)
Q4_K = GgmlType("Q4_K", Scheme(4, 32, 1, "float"), 4.5, 0.0048, 63)
Q5_0 = GgmlType("Q5_0", Scheme(5, 32, 1, "none"), 5.5, 0.0016)
Q5_K = GgmlType("Q5_K", Scheme(5, 32, 1, "float"), 5.5, 0.0012, 63)
Q5_1 = GgmlType("Q5_1", Q5_K.scheme, 6.0, 0.0012)
Q6_K = GgmlType("Q6_K", Scheme(6, 16, 1, "none"), 6.5625, 0.00028, 127)
Q8_0 = GgmlType("Q8_0", Scheme(8, 32, 1, "none"), 8.5, 0.000025)
# From the smallest on.
GGML_TYPES = (Q2_K, Q3_K, IQ4_XS, Q4_0, IQ4_NL, Q4_K, Q5_0, Q5_K, Q5_1, Q6_K, Q8_0)


def type_with(scheme: Scheme, width: int) -> GgmlType:
    """The smallest that has this scheme, for rows so wide."""
    return next(kind for kind in GGML_TYPES if kind.scheme == scheme and kind.divides(width))
