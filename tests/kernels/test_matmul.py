"""Every kernel against float64 arithmetic on plain codes. Triton runs on a GPU if there is one, else interpreted."""

import importlib.util
import random

import pytest
import torch

import hf_quant_kernels as kernels
import transformed
from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.cpu import CpuKernel, instruction_sets
from hf_quant_kernels.reference import REFERENCE
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.triton import TritonKernel
from hf_quant_kernels.triton.gpus import gpu_of

pytestmark = pytest.mark.filterwarnings("error:.*Using .* instead")  # a fallback must not pass for the kernel

GPU = torch.cuda.is_available()
KERNELS = {"reference": REFERENCE, **{name: CpuKernel(name) for name in instruction_sets()}}
if importlib.util.find_spec("triton"):
    KERNELS["triton"] = TritonKernel()
FP8 = Scheme(8, None, 1, "none", "fp8")
SCHEMES = [
    *(Scheme(bits, 64) for bits in (1, 2, 3, 4, 5, 8)),
    Scheme(3, 32, 1, "float"),
    Scheme(4, 32, 1, "none"),
    Scheme(6, 96),
    Scheme(8, None, 1, "none"),
    Scheme(4, 8, 0, "float"),
    Scheme(3, 8, 0),
    Scheme(8, None, 1, "none", "int", "dynamic"),
    Scheme(8, None, 1, "none", "int", "static"),
    FP8,
    FP8._replace(activations="dynamic"),
    FP8._replace(activations="static"),
    FP8._replace(activations="dynamic", group_size=128, shared_rows=128),
    Scheme(4, 16, 1, "none", "nvfp4", "static", None),
    Scheme(4, 32, 1, "none", "mxfp4"),
]
TRANSFORMING = [
    *map(trellis_scheme, (2, 3, 4)),
    Scheme(4, 64, rotation=64),
    Scheme(3, 32, 1, "float", rotation=8),
    Scheme(4, 32, reordered=True),
    Scheme(8, None, 1, "none", "int", "dynamic", rotation=64),
    Scheme(8, None, 1, "none", "int", "static", rotation=32),
    Scheme(4, 16, 1, "none", "nvfp4", None, None, rotation=16),
]


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] * (name == "triton")) for name in KERNELS])
def kernel(request):
    return KERNELS[request.param]


def device_of(kernel):
    return torch.device("cuda" if GPU and kernel.name == "triton" else "cpu")


def runs(kernel, weight, dtype=torch.float32):
    return kernel.refusal(weight.scheme, weight.in_features, dtype, device_of(kernel)) is None


def dense(weight):
    """The stored matrix."""
    if weight.scheme.is_trellis:
        return transformed.trellis_matrix(weight)
    scheme, (n, k) = weight.scheme, weight.shape
    rows, columns = torch.arange(n)[:, None], torch.arange(k)[None]
    at = (rows, columns // (scheme.group_size or k)) if scheme.axis else (rows % len(weight.scales), columns)
    if scheme.has_block_scales:
        codes, blocks = weight.plain_codes().long(), weight.block_scales[at]
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
        blocks = blocks.view(torch.float8_e4m3fn).double() if scheme.number == "nvfp4" else 2 ** (blocks.double() - 127)
        return values * blocks * weight.scales.double()
    if scheme.number == "fp8":
        return weight.plain_codes().view(torch.float8_e4m3fn).double() * weight.scales[at].double()
    return (weight.plain_codes().double() - weight.plain_zeros()[at].double()) * weight.scales[at].double()


def rounded(x, weight):
    scheme, parts = weight.scheme, []
    if scheme.transforms_inputs:
        x = (x.double() @ transformed.input_transform(weight)).to(x.dtype)
    if not scheme.activations or scheme.bits == 4:
        return x.double()
    for part in x.float().split(scheme.group_size or weight.in_features, -1):
        scale = part.abs().amax(-1, keepdim=True) / (448 if scheme.number == "fp8" else 127.5)
        scale = scale if weight.input_scale is None else weight.input_scale.float()
        if scheme.number == "fp8":
            parts.append((part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale)
        else:
            parts.append((part / scale).round().clamp(-128, 127).double() * scale)
    return torch.cat(parts, -1)


def tolerance(kernel, scheme, dtype):
    if kernel.name == "triton" and scheme.rounds_inputs:
        gpu = gpu_of(device_of(kernel))
        if not (gpu.has_fp8_units if scheme.number == "fp8" else gpu.has_tensor_cores):
            return 0.05  # weight-only
    if kernel.name == "cpu" and scheme.is_trellis and dtype == torch.float32:
        return 1e-4  # int16 activations
    if kernel.name == "cpu" and scheme.number not in ("fp8", "trellis") and not scheme.rounds_inputs:
        return 0.012  # int8 activations
    return {torch.float32: 2e-3 if scheme.rounds_inputs else 1e-5, torch.float16: 2e-3, torch.bfloat16: 0.01}[dtype]


def run_linear(kernel, x, weight, bias=None):
    device = device_of(kernel)
    return kernel.linear(x.to(device), weight.to(device), None if bias is None else bias.to(device)).cpu()


def assert_linear(kernel, weight, rows, dtype, with_bias=True):
    x = torch.randn(rows, weight.in_features).to(dtype)
    bias = torch.randn(weight.shape[0]).to(dtype) if with_bias else None
    out = run_linear(kernel, x, weight, bias)
    expected = rounded(x, weight) @ dense(weight).T + (bias.double() if with_bias else 0)
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    assert (out - expected).norm() <= tolerance(kernel, weight.scheme, dtype) * expected.norm(), (weight.scheme, rows)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_linear_at_every_batch_size_and_dtype(kernel, scheme):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        weight = random_weight((40, 192), scheme, dtype)
        if runs(kernel, weight, dtype):
            for rows in (0, 1, 3, 17, 70, 261):
                assert_linear(kernel, weight, rows, dtype, with_bias=rows != 3)
        else:
            assert kernel.name == "cpu" and scheme.axis == 0


@pytest.mark.parametrize("path", instruction_sets())
@pytest.mark.parametrize("scheme", [Scheme(4, 64), Scheme(4, 128, 1, "float"), SCHEMES[-1]], ids=str)
def test_each_count_of_inputs_that_share_an_unpacking_in_c(path, scheme):
    for rows, width in ((37, 384), (70, 4096 + (scheme.group_size or 0))):
        weight = random_weight((rows, width), scheme, torch.float32)
        for count in range(2, 11):
            assert_linear(KERNELS[path], weight, count, torch.float32)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_experts_run_only_their_tokens(kernel, scheme):
    stack = random_weight((5, 24, 192), scheme, torch.float32)
    if not runs(kernel, stack):
        pytest.skip("this kernel declines the scheme")
    device = device_of(kernel)
    for tokens in (0, 1, 9, 45, 70):
        x, ids = torch.randn(tokens, 192), torch.randint(4, (tokens, 3))
        ids[1::7, 0] = 5  # transformers marks a slot for another rank's expert this way
        expected = torch.zeros(tokens, 3, 24, dtype=torch.float64)
        for number in range(4):
            weight = stack.expert(number)
            expected += (ids == number)[..., None] * (rounded(x, weight) @ dense(weight).T)[:, None]
        out = kernel.experts(x.to(device), stack.to(device), ids.to(device)).cpu()
        assert out.shape == expected.shape
        assert (out - expected).norm() <= tolerance(kernel, scheme, torch.float32) * expected.norm()


@pytest.mark.parametrize("scheme", TRANSFORMING, ids=str)
def test_layers_that_transform_their_inputs(kernel, scheme):
    for dtype, counts in ((torch.float32, (0, 1, 19)), (torch.float16, (1, 70)), (torch.bfloat16, (1, 3))):
        weight = random_weight((128, 320), scheme, dtype)
        for rows in counts:
            assert_linear(kernel, weight, rows, dtype, with_bias=rows != 3)
    expected = dense(weight) @ transformed.input_transform(weight).T
    found = kernel.expand(weight.to(device_of(kernel)), torch.float32).cpu()
    assert (found - expected).norm() < 1e-5 * expected.norm()


def test_a_rotation_as_wide_as_the_layer_and_a_trellis_with_a_split_k(kernel):
    assert_linear(kernel, random_weight((8, 1024), Scheme(4, 64, rotation=1024), torch.float32), 2, torch.float32)
    for rows in (1, 2):
        assert_linear(kernel, random_weight((64, 1024), trellis_scheme(3), torch.float32), rows, torch.float32)


@pytest.mark.parametrize("scheme", [TRANSFORMING[at] for at in (1, 3, 5, 7)], ids=str)
def test_each_expert_transforms_in_its_own_way(kernel, scheme):
    stack, device = random_weight((3, 64, 128), scheme, torch.float32), device_of(kernel)
    for tokens in (0, 1, 20):
        x, ids = torch.randn(tokens, 128), torch.randint(4, (tokens, 2))  # 3 is outside the stack
        parts = [rounded(x, weight) @ dense(weight).T for weight in map(stack.expert, range(3))]
        expected = sum((ids == number)[..., None] * part[:, None] for number, part in enumerate(parts))
        out = kernel.experts(x.to(device), stack.to(device), ids.to(device)).cpu()
        assert out.shape == expected.shape
        assert (out - expected).norm() <= tolerance(kernel, scheme, torch.float32) * expected.norm()


@pytest.mark.parametrize("scheme", TRANSFORMING[1:4], ids=str)
def test_a_transform_hides_no_nan(kernel, scheme):
    weight, x, bias = random_weight((64, 128), scheme, torch.float32), torch.zeros(2, 128), torch.randn(64)
    x[1, 5] = torch.nan
    out = run_linear(kernel, x, weight, bias)
    assert torch.equal(out[0], bias) and out[1].isnan().all()


@pytest.mark.parametrize("scheme", [TRANSFORMING[at] for at in (1, 3, 5)], ids=str)
def test_gradients_pass_back_through_a_transform(scheme):
    weight, x, grad = (
        random_weight((64, 128), scheme, torch.float32),
        torch.randn(5, 128, requires_grad=True),
        torch.randn(5, 64),
    )
    kernels.linear(x, weight).backward(grad)
    torch.testing.assert_close(x.grad, (grad.double() @ dense(weight) @ transformed.input_transform(weight).T).float())


def test_odd_shapes_agree_or_are_declined(kernel):
    draw, ran = random.Random(0), 0
    for seed in range(40):
        group = draw.choice([32, 64, 128, 256, 24, None])
        scheme = Scheme(draw.randint(1, 8), group, 1, draw.choice(["int", "float", "none"]))
        width = draw.randint(1, 5) * (group or draw.choice([32, 37]))
        weight = random_weight((draw.choice([15, 33, 67]), width), scheme, torch.float32, seed)
        if runs(kernel, weight):
            assert_linear(kernel, weight, draw.choice([1, 2, 7, 17]), torch.float32)
            ran += 1
    assert ran >= 25


@pytest.mark.parametrize("scheme", SCHEMES[-8:-2], ids=str)
@pytest.mark.parametrize("shape", [(15, 32), (192, 288), (9, 50)])
def test_eight_bit_shapes_that_tensor_cores_dislike(kernel, scheme, shape):
    weight = random_weight(shape, scheme, torch.float32)
    if not runs(kernel, weight):
        pytest.skip("this kernel declines the width")
    for rows in (0, 1, 17):
        assert_linear(kernel, weight, rows, torch.float32)


@pytest.mark.parametrize("scheme", [SCHEMES[3], *SCHEMES[-8:-2]], ids=str)
@pytest.mark.parametrize("rows", [2, 9])
def test_a_zero_token_gives_the_bias_and_a_nan_is_not_hidden(kernel, scheme, rows):
    weight, x, bias = random_weight((16, 128), scheme, torch.float32), torch.zeros(rows, 128), torch.randn(16)
    x[1, 5] = torch.nan
    out = run_linear(kernel, x, weight, bias)
    assert torch.equal(out[0], bias)
    assert out[1].isnan().all()


@pytest.mark.parametrize("rows", [1, 8])
def test_a_code_equal_to_its_zero_stays_finite_under_a_huge_scale(kernel, rows):
    codes, zeros = torch.full((16, 64), 15), torch.full((16, 1), 15)
    weight = QuantizedWeight.from_codes(codes, torch.full((16, 1), 5000.0).half(), zeros, Scheme(4, 64))
    out = run_linear(kernel, torch.randn(rows, 64).half(), weight)
    assert out.abs().max() < 0.5  # against weights of up to 75000


def test_inputs_may_be_batched_and_strided(kernel):
    weight = random_weight((16, 64), Scheme(4, 32), torch.float32)
    x = torch.randn(3, 64, 5).transpose(1, 2)
    assert torch.equal(run_linear(kernel, x, weight), run_linear(kernel, x.reshape(15, 64), weight).view(3, 5, 16))


@pytest.mark.parametrize(
    "damage",
    [
        lambda weight: weight.replace(codes=weight.codes[:, :-1]),
        lambda weight: weight.replace(codes=weight.codes.long()),
        lambda weight: weight.replace(scales=weight.scales[:-1]),
        lambda weight: weight.replace(scales=weight.scales.double()),
        lambda weight: weight.replace(zeros=None),
        lambda weight: weight.replace(zeros=weight.zeros[:1]),
        lambda weight: weight.replace(input_scale=torch.ones(1)),
        lambda weight: weight.replace(scheme=Scheme(8, 32)),
        lambda weight: weight.replace(in_features=128),
    ],
)
def test_native_kernels_refuse_tensors_that_do_not_fit(damage):
    weight = damage(random_weight((16, 64), Scheme(4, 32), torch.float32))
    for kernel in (KERNELS[name] for name in KERNELS if name != "reference"):
        with pytest.raises(ValueError, match=r"weight|scales"):
            run_linear(kernel, torch.randn(1, 64), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", sorted({kernel.name for kernel in KERNELS.values()}))
def test_gradients_reach_inputs_and_bias(backend):
    device = "cuda" if GPU and backend == "triton" else "cpu"
    stack = random_weight((3, 16, 64), Scheme(4, 32), torch.float32)
    x, bias = torch.randn(5, 64, device=device, requires_grad=True), torch.randn(16, device=device, requires_grad=True)
    ids, grad = torch.randint(3, (5, 2)), torch.randn(5, 2, 16)
    kernels.linear(x, stack.expert(0).to(device), bias, backend).backward(grad[:, 0].to(device))
    torch.testing.assert_close(x.grad.cpu(), grad[:, 0] @ dense(stack.expert(0)).float())
    torch.testing.assert_close(bias.grad.cpu(), grad[:, 0].sum(0))
    x.grad = None
    kernels.experts(x, stack.to(device), ids.to(device), backend).backward(grad.to(device))
    matrices = torch.stack([dense(stack.expert(number)) for number in range(3)]).float()
    torch.testing.assert_close(x.grad.cpu(), torch.einsum("tsn,tsnk->tk", grad, matrices[ids]))
