"""Our blocks, as the gguf package reads them."""

import random

import gguf
import pytest
import torch

from hf_quant_ext.algorithms.ggml_grids import GGML_GPTQ, find_ggml_grid
from hf_quant_ext.algorithms.ggml_types import GGML_TYPES
from hf_quant_ext.algorithms.gptq import GPTQ
from hf_quant_ext.algorithms.recipe import InputStatistics
from hf_quant_ext.algorithms.solve import solve
from hf_quant_ext.exporters.gguf import blocks
from hf_quant_ext.formats.fp4 import fp4_scheme
from hf_quant_kernels import Scheme, dequantize, grid_errors

GGUF_TYPES = {kind.name.lower(): kind.scheme for kind in GGML_TYPES}


def read_back(weight):
    kind = blocks.smallest_that_holds(weight)
    return kind.name, torch.tensor(gguf.dequantize(kind.encode(weight).numpy(), gguf.GGMLQuantizationType[kind.name]))


def awkward(draw, name):
    width = 256 * draw.randint(1, 3) + 32 * (name == "q5_1")  # which is Q5_K wherever that fits
    weight = torch.randn(draw.randint(6, 9), width) * 10 ** draw.uniform(-4, 1)
    weight[0], weight[1, :32], weight[2, 64:96] = 0, weight[1, 0].abs(), weight[2, 64:96] * 1e-3
    weight[3], weight[4], weight[5, 7] = weight[3].abs(), -weight[4].abs(), weight[5, 7] * 30
    return weight


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_the_solvers_grid_is_the_block_types_own(name):
    draw = random.Random(0)
    for _ in range(20):
        weight = solve(awkward(draw, name), GGUF_TYPES[name], torch.bfloat16, find=find_ggml_grid)
        kind, found = read_back(weight)
        assert kind == name.upper()
        torch.testing.assert_close(found, dequantize(weight), rtol=0, atol=5e-7 * float(found.abs().max()))


@pytest.mark.parametrize(
    ("name", "error"),
    [("q4_0", 0.083), ("iq4_nl", 0.079), ("q4_k", 0.074), ("q5_k", 0.038), ("q6_k", 0.019), ("q8_0", 0.0055)],
)
def test_each_type_loses_what_its_bits_allow(name, error):
    weight = torch.randn(64, 512) * 0.02
    found = read_back(solve(weight, GGUF_TYPES[name], torch.float32, find=find_ggml_grid))[1]
    assert (found - weight).norm() < error * weight.norm()


@pytest.mark.parametrize("kind", GGML_TYPES, ids=lambda kind: kind.name)
def test_a_budget_knows_each_types_size_and_error(kind):
    weight = torch.randn(128, 512 + 32 * (kind.name == "Q5_1")) * 0.02
    solved = solve(weight, kind.scheme, torch.float32, find=find_ggml_grid)
    assert blocks.BLOCK_TYPES[kind.name].encode(solved).numel() == kind.nbytes(weight.numel())
    assert float((read_back(solved)[1] - weight).square().mean() / 0.02**2) == pytest.approx(kind.error, rel=0.06)


@pytest.mark.parametrize(
    ("scheme", "name", "is_exact"),
    [
        (Scheme(4, 64, 1, "none"), "Q4_0", True),
        (Scheme(3, 128), "Q4_0", True),
        (Scheme(2, None), "Q4_0", True),
        (Scheme(4, 64), "Q4_1", False),
        (Scheme(4, 32, 1, "float"), "Q4_1", False),
        (Scheme(5, 64, 1, "none"), "Q5_0", True),
        (Scheme(5, 64), "Q5_1", False),
        (Scheme(6, 64), "Q8_0", True),
        (Scheme(8, None, 1, "none"), "Q8_0", True),
        (fp4_scheme("mxfp4"), "MXFP4", True),
    ],
    ids=str,
)
def test_a_checkpoints_codes_go_into_the_smallest_type(scheme, name, is_exact):
    for seed in range(5):
        weight = solve(torch.randn(24, 256 * (1 + seed % 2)) * 0.2, scheme, torch.bfloat16)
        (kind, found), expected = read_back(weight), dequantize(weight, torch.float32)
        assert kind == name and torch.equal(found, expected) == is_exact
        assert (found - expected).abs().max() < 0.02 * weight.group_scales().abs().max()


@pytest.mark.parametrize(
    "scheme",
    [Scheme(4, 16), Scheme(4, 32, 0), Scheme(6, 64, 1, "float"), fp4_scheme("nvfp4")._replace(rotation=16)],
    ids=str,
)
def test_no_type_claims_what_it_cannot_hold(scheme):
    assert blocks.smallest_that_holds(solve(torch.randn(32, 256), scheme, torch.float32)) is None


@pytest.mark.parametrize(("size", "rows"), [(16, 1), (32, 33), (32, 700)])
def test_the_search_in_c_and_in_torch_finds_the_errors_of_plain_rounding(size, rows):
    values, costs, scheme = torch.randn(3, size, rows), torch.rand(3, size), Scheme(3, size)
    scales, zeros = (torch.rand(5, 3, rows) + 0.2) * torch.randn(5, 3, rows).sign(), 7 * torch.rand(5, 3, rows)
    exact = values / scales[:, :, None] + zeros[:, :, None]
    expected = ((exact.round().clamp(0, 7) - exact).square() * costs[..., None]).sum(2)
    for errors in (grid_errors.grid_errors, grid_errors.in_torch):
        torch.testing.assert_close(errors(values, costs, scales, zeros, scheme), expected, rtol=1e-4, atol=1e-4)


def correlated_inputs(width):
    """With columns of many sizes, so that GPTQ takes them out of order."""
    inputs = torch.randn(4096, width) + torch.randn(4096, 16) @ torch.randn(16, width) * 0.25
    return inputs * torch.rand(width).mul(0.5).exp()


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_calibrated_stacks_lie_on_the_block_types_own_grid(name):
    weights = [awkward(random.Random(1), name) for _ in range(2)]
    inputs = [correlated_inputs(weights[0].shape[1]) for _ in weights]
    factors = [GGML_GPTQ.prepare(InputStatistics(x.T @ x, len(x)), GGUF_TYPES[name], []) for x in inputs]
    together = GGML_GPTQ.solve(weights, GGUF_TYPES[name], torch.bfloat16, factors, None)
    for dense, factor, weight in zip(weights, factors, together, strict=True):
        (kind, found), (alone,) = (
            read_back(weight),
            GGML_GPTQ.solve([dense], weight.scheme, dense.dtype, [factor], None),
        )
        assert kind == name.upper()
        torch.testing.assert_close(found, dequantize(weight), rtol=0, atol=5e-7 * float(found.abs().max()))
        assert (found - dense).norm() < 1.1 * (dequantize(alone) - dense).norm()


@pytest.mark.parametrize(
    ("name", "share"), [("q4_0", 1), ("iq4_nl", 1), ("q4_k", 0.95), ("q5_k", 0.97), ("q6_k", 0.97)]
)
def test_a_grid_that_is_searched_on_the_way_beats_one_found_before(name, share):
    weight, inputs, scheme = torch.randn(256, 512) * 0.02, correlated_inputs(512), GGUF_TYPES[name]
    statistics = InputStatistics(inputs.T @ inputs, len(inputs))
    on_the_way, before = (
        dequantize(
            solver.solve([weight], scheme, torch.float32, [solver.prepare(statistics, scheme, [weight])], None)[0]
        )
        for solver in (GGML_GPTQ, GPTQ)
    )
    errors = [float((inputs @ (found - weight).T).square().mean()) for found in (on_the_way, before)]
    assert errors[0] < share * errors[1]
