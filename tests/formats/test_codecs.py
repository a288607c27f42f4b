"""Seeded round trips through every codec that writes."""

import json
import random

import pytest
import torch

import tiny
from hf_quant_ext.formats import Contents, reader_for, writers
from hf_quant_ext.formats.base import Matrix
from hf_quant_kernels import Scheme, dequantize
from hf_quant_kernels.packing import pack, unpack
from hf_quant_kernels.selfcheck import random_weight


@pytest.mark.parametrize("bits", range(1, 9))
def test_packing_is_a_little_endian_bit_stream(bits):
    for count in (1, 7, 32, 33, 100):
        codes = torch.randint(1 << bits, (3, count), dtype=torch.uint8)
        words = pack(codes, bits)
        for row, packed in zip(codes.tolist(), words, strict=True):
            assert int.from_bytes(packed.numpy().tobytes(), "little") == sum(
                code << bits * at for at, code in enumerate(row)
            )
        assert torch.equal(unpack(words, bits, count), codes)


def cases(bits, draw):
    for zeros in ("int", "float", "none"):
        for axis in (0, 1):
            yield Scheme(bits, draw.choice([8, 24, None]), axis, zeros)
    for number in ("int", "fp8") if bits == 8 else ():
        for activations in ("static", "dynamic"):
            yield from (Scheme(8, None, 1, "none", number, activations, rows) for rows in (1, None))
        yield Scheme(8, 32, 1, "none", "fp8", "dynamic", 16)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("name", writers())
def test_round_trip(name, bits):
    writer, draw, held = writers()[name], random.Random(bits), 0
    for seed, scheme in enumerate(list(cases(bits, draw)) * 3):
        shape = (24 * draw.randint(1, 4), 24 * draw.randint(1, 4))
        contents = Contents([Matrix(["layer"], scheme, "linear", shape[0])])
        if writer.refusal(contents):
            continue
        weight = random_weight(shape, scheme, draw.choice([torch.float16, torch.bfloat16, torch.float32]), seed)
        span = scheme.shared_rows or shape[0]
        weight = weight.replace(scales=weight.scales[torch.arange(len(weight.scales)) // span * span])
        tensors, reader = (
            writer.encode("layer.weight", weight),
            reader_for(json.loads(json.dumps(writer.describe(contents)))),
        )
        found, keys = reader.examine("layer.weight", ["layer"], ["Linear"], shape, tensors.get)
        assert sorted(keys) == sorted(tensors)
        decoded = reader.decode("layer.weight", tensors, found, shape)
        assert torch.equal(dequantize(decoded), dequantize(weight))
        assert name == "awq" or (found == scheme and tiny.same_tensors(decoded.tensors(), weight.tensors()))
        held += 1
    assert bool(held) == (name != "awq" or bits == 4)
