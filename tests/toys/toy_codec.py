"""A new checkpoint format: one byte for each code, and one for each zero."""

import torch

from hf_quant_ext.formats import CODECS, Writer
from hf_quant_ext.formats.base import FLOATS, Spec, sibling_key
from hf_quant_kernels import QuantizedWeight, Scheme


class BytesCodec(Writer):
    name, marks = "bytes", ("codes", "steps", "offsets")
    keys = ("bits", "group")

    def __init__(self, config):
        self._scheme = Scheme(config["bits"], config["group"])

    def scheme(self, weight_key, names, classes, shape, fetch):
        return self._scheme

    def scales_key(self, weight_key):
        return sibling_key(weight_key, "steps")

    def layout(self, weight_key, scheme, shape, fetch):
        grid = scheme.grid(*shape)
        specs = Spec([shape], [torch.uint8]), Spec([grid], FLOATS), Spec([grid], [torch.uint8])
        return {sibling_key(weight_key, mark): spec for mark, spec in zip(self.marks, specs, strict=True)}

    def decode(self, weight_key, tensors, scheme, shape):
        return QuantizedWeight.from_codes(*(tensors[sibling_key(weight_key, mark)] for mark in self.marks), scheme)

    @staticmethod
    def encode(weight_key, weight):
        parts = {"codes": weight.plain_codes(), "steps": weight.scales, "offsets": weight.plain_zeros()}
        return {sibling_key(weight_key, mark): part.contiguous() for mark, part in parts.items()}

    @classmethod
    def describe(cls, contents):
        scheme = contents.matrices[0].scheme
        return {"quant_method": cls.name, "bits": scheme.bits, "group": scheme.group_size}


CODECS.append(BytesCodec)
