"""Seeded round trips through every codec that writes."""

import json
import random

import pytest
import torch

import tiny
from hf_quant_ext.formats import Contents, reader_for, writers
from hf_quant_ext.formats.base import Matrix
from hf_quant_ext.formats.fp4 import fp4_scheme
from hf_quant_kernels import Scheme, dequantize
from hf_quant_kernels.packing import pack, unpack
from hf_quant_kernels.scheme import trellis_scheme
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
    yield Scheme(bits, 8, reordered=True)
    yield from (Scheme(bits, 8, 1, zeros, rotation=draw.choice([2, 16, 64])) for zeros in ("int", "float"))
    if bits in (2, 3, 4):
        yield trellis_scheme(bits)
    for number in ("nvfp4", "mxfp4") if bits == 4 else ():
        yield from (fp4_scheme(number, rounds_inputs) for rounds_inputs in (False, True))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("name", sorted(writers().keys() - {"mxfp4"}))
def test_round_trip(name, bits):
    writer, draw, held = writers()[name], random.Random(bits), 0
    for seed, scheme in enumerate(list(cases(bits, draw)) * 3):
        shape = (24 * draw.randint(1, 4), (32 if scheme.has_block_scales else 24) * draw.randint(1, 4))
        shape = (64 * draw.randint(1, 3), 64 * draw.randint(1, 3)) if scheme.rotation else shape
        contents = Contents([Matrix(["layer"], scheme, "linear", shape[0])])
        if writer.refusal(contents):
            continue
        weight = random_weight(shape, scheme, draw.choice([torch.float16, torch.bfloat16, torch.float32]), seed)
        span = scheme.shared_rows or shape[0]
        weight = weight.replace(scales=weight.scales[torch.arange(len(weight.scales)) // span * span])
        if scheme.has_block_scales:  # these formats hold float32 inverses, or no float scale at all
            weight = weight.replace(scales=torch.full((shape[0], 1), 1.0 if scheme.number == "mxfp4" else 2.0**-seed))
            weight = weight if weight.input_scale is None else weight.replace(input_scale=torch.tensor([0.25]))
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


def test_round_trip_of_gpt_oss_experts():
    writer, draw = writers()["mxfp4"], random.Random(0)
    for seed in range(10):
        shape = (draw.randint(1, 3), 2 * draw.randint(1, 9), 32 * draw.randint(1, 4))
        weight = random_weight(shape, fp4_scheme("mxfp4"), torch.float32, seed).replace(
            scales=torch.ones(*shape[:2], 1)
        )
        tensors, reader = writer.encode("experts.down_proj", weight), reader_for({"quant_method": "mxfp4"})
        found, keys = reader.examine("experts.down_proj", ["experts.down_proj"], [], shape, tensors.get)
        assert sorted(keys) == sorted(tensors) and reader.shape("experts.down_proj", tensors) == shape
        assert tiny.same_tensors(reader.decode("experts.down_proj", tensors, found, shape).tensors(), weight.tensors())
