"""A new number format: three bits for 0 and a few powers of two."""

import torch

from hf_quant_ext import HqqExtConfig
from hf_quant_kernels import NUMBER_FORMATS, NumberFormat, Scheme

VALUES = torch.tensor([-4.0, -2, -1, 0, 0.5, 1, 2, 4])


def encode(values):
    return (values[..., None] - VALUES).abs().argmin(-1).to(torch.uint8)


def decode(codes):
    return VALUES[codes.long()]


NUMBER_FORMATS["powers"] = NumberFormat((3,), 4.0, lambda values, bits: decode(encode(values)), encode, decode)


class PowersConfig(HqqExtConfig):
    def scheme(self, changes, experts=False):
        return Scheme(3, 32, zero_point="none", number="powers")
