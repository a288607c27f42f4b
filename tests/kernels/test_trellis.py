"""The trellis code's layout, and its search in torch, C and Triton."""

import pytest
import torch

import transformed
from hf_quant_kernels import QuantizedWeight, dequantize, dequantize_rows, tile_sweep, trellis
from hf_quant_kernels.cpu import instruction_sets, native
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.transforms import rotate

EVERY_WIDTH = pytest.mark.parametrize("bits", [2, 3, 4])


def noise(*shape, bits):
    return torch.randn(shape) * trellis.codebook(bits).std() / 1.07


def errors(states, targets, bits):
    return (trellis.codebook(bits)[states.long()] - targets).square().sum(1)


@pytest.mark.parametrize("size", [2, 8, 64, 128, 512])
def test_a_rotation_is_sylvesters(size):
    x = torch.randn(3, 1024)
    torch.testing.assert_close(rotate(x, size), (x.double() @ transformed.hadamard(1024, size)).float())


@EVERY_WIDTH
def test_the_layout_is_the_documented_one(bits):
    weight = random_weight((128, 192), trellis_scheme(bits), torch.bfloat16)
    expected = transformed.trellis_matrix(weight) @ transformed.input_transform(weight).T
    torch.testing.assert_close(dequantize(weight, torch.float32), expected.float())
    rows = torch.tensor([127, 3, 3, 64])
    torch.testing.assert_close(dequantize_rows(weight, rows, torch.float32), expected[rows].float())


def test_it_is_cut_and_joined_only_at_whole_tiles():
    weight = random_weight((192, 192), trellis_scheme(3), torch.float32)
    whole = dequantize(weight)
    torch.testing.assert_close(dequantize(weight.part(1, 64, 192)), whole[:, 64:])
    swapped = QuantizedWeight.join([weight.part(0, 128, 192), weight.part(0, 0, 128)])
    torch.testing.assert_close(dequantize(swapped), whole.roll(64, 0))
    for dim in (0, 1):
        with pytest.raises(ValueError, match="split a group or a block"):
            weight.part(dim, 32, 128)
    with pytest.raises(ValueError, match="scale them otherwise"):
        QuantizedWeight.join([weight, weight.replace(column_scales=-weight.column_scales)])


@pytest.mark.parametrize(("bits", "rows"), [(2, 9), (3, 6), (4, 4)])
def test_the_search_finds_the_best_of_all_rings_that_close_alike(bits, rows):
    rings = torch.arange(1 << rows * bits)
    states = (rings | rings << rows * bits)[:, None] >> torch.arange(rows) * bits & 0xFFF
    values = torch.tensor([transformed.value_of(state, bits) for state in range(4096)])[states]
    targets, shared = noise(12, rows, bits=bits), (1 << 12 - bits) - 1
    for target, found in zip(targets, trellis.search(targets, bits), strict=True):
        alike = rings & shared == found[0] & shared
        assert found.tolist() == states[alike][(values[alike] - target).square().sum(1).argmin()].tolist()


def test_the_closing_bits_are_nearly_the_best_of_all():
    targets, book = noise(12, 64, bits=4), trellis.codebook(4)
    # For each way to close the ring, the cheapest path to each edge so far. This goes down the rows, and ours goes up.
    best = []
    for target in targets:
        costs = torch.eye(256).log().neg()
        for value in target:
            costs = (costs[:, None] + (book - value).square().view(16, 256)).view(256, 256, 16).amin(2)
        best.append(costs.diagonal().min())
    ratios = errors(trellis.search(targets, 4), targets, 4) / torch.stack(best)
    assert ratios.min() > 0.9999 and ratios.mean() < 1.05


@EVERY_WIDTH
@pytest.mark.parametrize("isa", range(len(instruction_sets())), ids=instruction_sets())
def test_the_sweep_in_c_is_as_good_as_the_one_in_torch(bits, isa):
    weights, scales = noise(64, 64, bits=bits) * 0.25, torch.tensor([0.25])
    ldl = torch.randn(64, 64).tril(-1) * 0.1

    def miss(words, left):
        """How far the values lie from what each column aimed at."""
        torch.testing.assert_close(left, weights - trellis.decode(words[0], bits).T * 0.25)
        return (left + ldl @ left).square().mean()

    ours, theirs = weights.clone(), weights.clone()[None]
    found = miss(tile_sweep.sweep_in_c(weights, ours, ldl, scales, bits, isa), ours)
    words = tile_sweep.sweep(weights[None], theirs, ldl[None], scales[None], bits, lambda x: trellis.search(x, bits))
    assert found < 1.05 * miss(words[0], theirs[0])
    # With no feedback they have the same targets, and differ only by the rounding of costs.
    plain = trellis.decode(tile_sweep.sweep_in_c(weights, weights.clone(), ldl * 0, scales, bits, isa)[0], bits).T
    expected = errors(trellis.search(weights * 4, bits), weights * 4, bits).sum()
    assert (plain - weights * 4).square().sum() < 1.01 * expected


def test_wild_targets_still_give_the_errors_of_what_is_stored():
    weights = torch.randn(64, 64).pow(9) * 1e4
    left = weights.clone()
    words = tile_sweep.sweep_in_c(weights, left, torch.zeros(64, 64), torch.ones(1), 2)
    torch.testing.assert_close(left, weights - trellis.decode(words[0], 2).T, atol=1e-3, rtol=1e-6)


@pytest.mark.gpu
@EVERY_WIDTH
def test_the_search_in_triton_finds_the_same_states(bits):
    viterbi = pytest.importorskip("hf_quant_kernels.triton.viterbi")
    device, targets = torch.device("cuda" if torch.cuda.is_available() else "cpu"), noise(3, 64, bits=bits)
    found = viterbi.build(device, bits)(targets.to(device)).cpu()
    assert torch.equal(found >> bits, found.roll(-1, 1) & (1 << 12 - bits) - 1)
    torch.testing.assert_close(errors(found, targets, bits), errors(trellis.search(targets, bits), targets, bits))


def test_without_the_extension_it_says_that_it_is_slow(monkeypatch):
    weights = noise(1, 64, 64, bits=4)
    monkeypatch.setattr(native, "extension", None)
    monkeypatch.setattr(native, "why_missing", "its C extension was not built")
    left = weights.clone()
    with pytest.warns(RuntimeWarning, match="plain torch.*was not built"):
        tile_sweep.round_tiles(weights, left, torch.zeros(1, 64, 64), torch.ones(1, 1), 4)
    assert left.square().mean() < 0.006 * weights.square().mean()
