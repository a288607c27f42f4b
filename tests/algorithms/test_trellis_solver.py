"""The trellis solver on single matrices."""

import pytest
import torch

import tiny
from hf_quant_ext import TrellisExtConfig
from hf_quant_ext.algorithms.gptq import GPTQ
from hf_quant_ext.algorithms.recipe import InputStatistics
from hf_quant_ext.algorithms.trellis import TRELLIS, TRELLIS_GPTQ
from hf_quant_ext.calibration.solve.shared_input import Matrix, solve_layers
from hf_quant_kernels import Scheme, dequantize
from hf_quant_kernels.scheme import trellis_scheme

THREE = trellis_scheme(3)


def loss(weight, dense, x=None):
    found = dequantize(weight, torch.float32)
    return tiny.distance(*(w if x is None else x @ w.T for w in (found, dense))) ** 2


def inputs(width):
    """Correlated, with a few large channels."""
    x = torch.randn(4096, width) + torch.randn(4096, 24) @ torch.randn(24, width) * 0.5
    x[:, 5::50] *= 10
    return x


def calibrated(solver, scheme, dense, x, panels=1):
    parts = zip(x.tensor_split(panels, 1), dense.tensor_split(panels, 1), strict=True)
    prepared = [solver.prepare(InputStatistics(own.T @ own, len(x)), scheme, [part]) for own, part in parts]
    return solver.in_panels(dense, scheme, torch.float32, prepared, None)


# No quantizer of single values gets below 0.118, 0.0345 and 0.0095, and nothing at all below 4 ** -bits.
@pytest.mark.parametrize(("bits", "most"), [(2, 0.08), (3, 0.0205), (4, 0.0054)])
def test_its_error_on_gaussian_noise(bits, most):
    dense = torch.randn(128, 256)
    assert 4.0**-bits < loss(TRELLIS.solve(dense, trellis_scheme(bits), torch.bfloat16, None), dense) < most


def test_two_bits_hardly_shrink_a_matrix():
    dense = torch.randn(256, 256)
    found = dequantize(TRELLIS.solve(dense, trellis_scheme(2), torch.float32, None))
    assert 0.95 < (found * dense).sum() / dense.square().sum() < 1


@pytest.mark.parametrize("scheme", [Scheme(4, 64, rotation=64), Scheme(3, 128, rotation=64), THREE], ids=str)
def test_without_data_a_rotation_still_spares_unusual_columns(scheme):
    dense = torch.randn(128, 256)
    dense[:, 7::64] *= 0.3
    errors = (dequantize(TRELLIS.solve(dense, scheme, torch.float32, None)) - dense).square().mean(0)
    assert errors[7::64].mean() < 0.06 * errors.median()


AWKWARD = {
    "heavy tails": lambda w: w**5,
    "sparse": lambda w: w * (torch.rand_like(w) < 0.02),
    "uneven rows and columns": lambda w: w * torch.randn(128, 1).exp() * torch.randn(128).exp(),
    "an identity": lambda w: torch.eye(128),
    "rank one": lambda w: w[:, :1] * w[:1],
    "tiny": lambda w: w * 1e-25,
    "huge": lambda w: w * 1e25,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_matrices_lose_about_as_much_as_noise(name):
    dense = AWKWARD[name](torch.randn(128, 128))
    found = dequantize(TRELLIS.solve(dense, THREE, torch.bfloat16, None), torch.float32)
    assert tiny.distance(found / dense.abs().max(), dense / dense.abs().max()) ** 2 < 0.04


def test_a_constant_matrix_is_the_worst_case():
    """Its rotated columns differ widely in size, and a tile has one scale for them all."""
    dense = torch.randn(128, 128) + 30
    assert loss(TRELLIS.solve(dense, THREE, torch.bfloat16, None), dense) < 0.1


@pytest.mark.parametrize("size", [1e-5, 1, 1e3])
def test_float16_holds_the_scales(size):
    dense = (torch.randn(64, 128) * size).half()
    assert loss(TRELLIS.solve(dense, THREE, torch.float16, None), dense.float()) < 0.022


def test_zeros_stay_zeros_and_a_nan_is_refused():
    dense = torch.randn(128, 64)
    dense[3], dense[64:] = 0, 0
    for matrix in (dense, dense * 0):
        for weight in (
            TRELLIS.solve(matrix, THREE, torch.float16, None),
            calibrated(TRELLIS_GPTQ, THREE, matrix, inputs(64)),
        ):
            assert torch.equal(dequantize(weight, torch.float32).any(1), matrix.any(1))
    dense[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        TRELLIS.solve(dense, THREE, torch.float32, None)


def test_feedback_and_rotation_gain_on_the_layers_own_inputs():
    dense, x = torch.randn(128, 256), inputs(256)
    coded, in_panels = (loss(calibrated(TRELLIS_GPTQ, THREE, dense, x, panels), dense, x) for panels in (1, 2))
    assert coded < in_panels < 0.3 * loss(TRELLIS.solve(dense, THREE, torch.float32, None), dense, x)
    assert coded < 0.6 * loss(calibrated(GPTQ, Scheme(3, 64), dense, x), dense, x)
    dense = dense**3
    rotated, plain = (loss(calibrated(GPTQ, Scheme(4, 64, rotation=size), dense, x), dense, x) for size in (64, None))
    assert rotated < 0.7 * plain


def test_costly_rows_are_spared_and_siblings_share_their_transform():
    dense, x, costs = torch.randn(128, 128), inputs(128), torch.ones(128)
    costs[::16] = 400

    def solved(row_costs):
        matrices = [Matrix(dense, trellis_scheme(bits), torch.float32, None, None, row_costs) for bits in (3, 4)]
        first, second = solve_layers(TrellisExtConfig().recipe(), matrices, [InputStatistics(x.T @ x, len(x))])
        assert first.transforms_like(second)
        return (x @ (dequantize(first) - dense).T).square().sum(0) @ costs

    assert solved(costs) < 0.5 * solved(None)
