import pytest
import torch

import tiny
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.algorithms import gptq, hqq, regression, scaling, yaqa
from hf_quant_ext.algorithms.allocation import GRID_ERRORS, Option, choose
from hf_quant_ext.algorithms.factors import factor_hessian
from hf_quant_ext.algorithms.recipe import InputStatistics
from hf_quant_ext.algorithms.solve import round_to_nearest, solve
from hf_quant_kernels import Scheme, dequantize
from hf_quant_kernels.gptq import round_block
from hf_quant_kernels.reference import gptq_sweep

WIDTHS = [1, 2, 3, 4, 5, 6, 8]


def library(weight, bits, axis, round_zero=False):
    tiny.needs("hqq")
    from hqq.core.quantize import Quantizer

    codes, meta = Quantizer.quantize(
        weight, bits, group_size=32, axis=axis, round_zero=round_zero, bitpack=False, device="cpu"
    )
    return ((codes - meta["zero"]) * meta["scale"]).view_as(weight), meta


def solved(weight, scheme, dtype=torch.float32, known=None):
    packed = solve(weight, scheme, dtype) if known is None else gptq.gptq_solve([weight], scheme, dtype, [known])[0]
    return dequantize(packed, dtype).float()


def factor(x):
    return factor_hessian(InputStatistics(x.T @ x, len(x)))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("spread", [0.05, 3.0])  # the Lp norm acts only on large residuals
def test_the_classic_solver_finds_the_librarys_zeros(bits, spread):
    weight = torch.randn(64, 128) * spread
    meta = library(weight, bits, 1)[1]
    scale, zero = hqq.classic(weight.view(-1, 32).T, (1 << bits) - 1)
    torch.testing.assert_close(scale, meta["scale"].flatten())
    assert (zero - meta["zero"].flatten()).abs().mean() < 2e-3


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("axis", [0, 1])
def test_float_zeros_beat_the_library_and_integer_zeros_come_close(bits, axis):
    weight = torch.distributions.StudentT(6).sample((128, 256)) * 0.03
    theirs = tiny.distance(library(weight, bits, axis)[0], weight)
    assert tiny.distance(solved(weight, Scheme(bits, 32, axis, "float")), weight) < 0.99 * theirs
    assert tiny.distance(solved(weight, Scheme(bits, 32, axis, "int")), weight) < 1.06 * theirs


@pytest.mark.parametrize("axis", [0, 1])
def test_the_reference_solver_is_the_library(axis):
    tiny.needs("hqq")
    layers = [
        tiny.load(config).model.layers[0].mlp.up_proj
        for config in (None, HqqExtConfig(4, 32, axis, solver="reference"))
    ]
    assert torch.equal(layers[1].dense(), library(layers[0].weight.data, 4, axis, round_zero=True)[0])


SCHEMES = [Scheme(bits, 32, 1, zeros) for bits in WIDTHS for zeros in ("int", "float", "none")]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_zero_tiny_and_constant_groups(scheme, dtype):
    weight = torch.randn(8, 64)
    weight[0], weight[1], weight[2], weight[3], weight[4] = 0, 1e-30, 0.5, -0.5, torch.randn(64) * 1e-30
    found = solved(weight.to(dtype), scheme, dtype)
    assert found.isfinite().all()
    assert torch.equal(found[[0, 2, 3]], weight[[0, 2, 3]])
    assert found[[1, 4]].abs().max() < 1e-29


@pytest.mark.parametrize(
    "scheme",
    [
        *SCHEMES[6:],
        Scheme(8, None, 1, "none", "fp8"),
        Scheme(8, None, 1, "none", "fp8", None, None),
        Scheme(8, None, 1, "none", "int", None, None),
    ],
    ids=str,
)
def test_float16_weights_near_the_limit_stay_finite(scheme):
    weight = ((torch.rand(16, 64) * 2 - 1) * 65504).half()
    weight[:, 0], weight[:8, 1] = 65504, -65504
    weight[0] = 6e4 + 100 * torch.randn(64)
    found = solved(weight, scheme, torch.float16)
    assert found.isfinite().all() and tiny.distance(found, weight) < 0.2


@pytest.mark.parametrize(
    "scheme",
    [Scheme(3, 32), Scheme(4, 32, 1, "float"), Scheme(4, None, 1, "none"), Scheme(8, None, 1, "none", "fp8")],
    ids=str,
)
def test_gptq_cuts_the_output_error_on_new_inputs(scheme):
    weight, mixing = torch.randn(48, 160), torch.randn(160, 160) * torch.linspace(0, 1, 160)[:, None] ** 4
    seen, unseen = torch.randn(2, 2000, 160) @ mixing
    plain, fed = (solved(weight, scheme, known=known) for known in (None, factor(seen)))
    assert tiny.distance(unseen @ fed.T, unseen @ weight.T) < 0.75 * tiny.distance(unseen @ plain.T, unseen @ weight.T)


@pytest.mark.parametrize("x", [torch.zeros(4, 64), torch.randn(1, 64), torch.randn(99, 64) * torch.logspace(-6, 6, 64)])
def test_degenerate_statistics_do_no_harm(x):
    weight = torch.randn(16, 64)
    found = solved(weight, Scheme(4, 32), known=factor(x))
    assert (x @ (found - weight).T).norm() <= 0.15 * (x @ weight.T).norm()
    assert found.isfinite().all()


def test_scaling_protects_costly_columns_and_keeps_shared_sources_equal():
    weight, size, source = torch.randn(64, 128), torch.ones(128), torch.arange(128) % 64
    size[[3, 40]] = 30
    x, scales = (
        torch.randn(500, 128) * size,
        scaling.awq_scales([weight], InputStatistics(size.square().diag(), 1), Scheme(4, 64), source),
    )
    errors = [(x @ (round_to_nearest(weight * s, Scheme(4, 64)) / s - weight).T).norm() for s in (1, scales)]
    assert errors[1] < 0.6 * errors[0]
    assert torch.equal(scales[:64], scales[64:])


def test_bits_go_to_the_most_sensitive_layers_within_the_budget():
    def allocate(sensitivities, sizes, budget):
        pairs = zip(sensitivities, sizes, strict=True)
        items = [[Option(bits * size, cost * error) for bits, error in GRID_ERRORS.items()] for cost, size in pairs]
        return [list(GRID_ERRORS)[at] for at in choose(items, budget)]

    assert allocate([1, 100, 1, 100], [10] * 4, 3.5 * 40) == [2, 5, 2, 5]
    assert allocate([1e-6, 1, 1e6], [10, 10, 1], 3.2 * 21) == [2, 3, 8]
    assert allocate([1, 1], [10, 10], 2 * 20) == [2, 2]


@pytest.mark.parametrize("tokens", [40, 400])
def test_a_correction_is_half_of_the_ridge_solution_in_either_form(tokens):
    x, errors = torch.randn(tokens, 64, dtype=torch.float64), torch.randn(tokens, 8, dtype=torch.float64)
    ridge = x.square().sum(0).median() * (0.05 + 3 * 64 / tokens)
    padded = torch.cat([x, ridge.sqrt() * torch.eye(64)]), torch.cat([errors, errors.new_zeros(64, 8)])
    expected = torch.linalg.lstsq(*padded).solution.T / 2
    assert tiny.distance(regression.correction(x, errors), expected) < 1e-3
    assert tiny.distance(regression.correction_from_sums(x.T @ x, x.T @ errors, tokens), expected) < 1e-3


def test_yaqa_moves_error_to_outputs_that_matter_less():
    weight, scheme = torch.randn(250, 64), Scheme(4, 32)
    gradients = torch.randn(4000, 12) @ torch.randn(12, 250) + 0.3 * torch.randn(4000, 250)
    outputs = InputStatistics(gradients.T @ gradients, 4000)
    alone = solve(weight, scheme, torch.float32)
    together = yaqa.solve_rows(weight, scheme, outputs, lambda part: solve(part, scheme, torch.float32))
    costs = [(gradients @ (dequantize(found, torch.float32) - weight)).square().sum() for found in (together, alone)]
    assert costs[0] < 0.2 * costs[1]


@pytest.mark.parametrize(("bits", "columns", "rows"), [(2, 21, 37), (4, 64, 1), (4, 1, 64), (8, 64, 2050)])
def test_the_c_sweep_rounds_as_plain_torch_does(bits, columns, rows):
    scheme = Scheme(bits, 64)
    original, ldl = torch.randn(2, 80, rows), torch.randn(2, 80, 80) / 8
    scales = (torch.rand(2, columns, rows) + 0.5) * 4 / scheme.qmax
    zeros = torch.randint(scheme.qmax + 1, scales.shape).float()
    block, results = slice(5, 5 + columns), []
    for sweep in (round_block, gptq_sweep):
        targets, weights = original[:, block] + 0.1, original.clone()
        sweep(targets, weights[:, block], ldl[:, block, block], scales, zeros, scheme)
        results.append((targets, weights))
    ties = rows // 200  # which the two may break differently
    assert (results[0][0] != results[1][0]).any(1).sum() <= ties
    assert (~torch.isclose(results[0][1], results[1][1], atol=1e-4)).any(1).sum() <= ties
    with pytest.raises(ValueError, match="float32 matrices of one shape"):
        round_block(targets.double(), weights[:, block], ldl[:, block, block], scales, zeros, scheme)
