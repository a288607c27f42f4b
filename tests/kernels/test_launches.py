"""How often the Triton kernels are launched, what they keep between calls, and what happens when one is wrong."""

import copy
import gc
import random
import threading
import warnings
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hf_quant_kernels.reference import gptq_sweep

pytest.importorskip("triton")

import hf_quant_ext
import hf_quant_kernels as kernels
import tiny
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.nn import QuantExperts, Slot, make_packed
from hf_quant_kernels import BackendError, Scheme, dispatch, faults, routing
from hf_quant_kernels.reference import REFERENCE
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.triton import TritonKernel, first_launch, launcher, matmul, programs, sorting
from hf_quant_kernels.triton import gptq as triton_gptq
from hf_quant_kernels.triton.gpus import Gpu

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*Using .* instead")]

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
FOUR = Scheme(4, 64)
INT8, FP8 = (Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8"))
EIGHT_BIT = [INT8, INT8._replace(activations="static"), FP8._replace(group_size=128, shared_rows=128)]


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.setattr(TritonKernel, "serves", lambda self, device: device == DEVICE)
    monkeypatch.setattr(dispatch, "KERNELS", (dispatch.KERNELS[0], REFERENCE))
    dispatch.forget_choices()
    matmul.forget()
    with torch.no_grad():
        yield
    dispatch.forget_choices()
    matmul.forget()


@pytest.fixture
def launches(monkeypatch):
    """The name and grid of each."""
    made, bind = [], launcher.Launcher.bind

    def noting(self, *tensors):
        launch = bind(self, *tensors)
        return lambda grid, *varying: made.append((self._kernel.__name__, grid)) or launch(grid, *varying)

    monkeypatch.setattr(launcher.Launcher, "bind", noting)
    return made


class Calls(TorchFunctionMode):
    """Those of torch's that make a tensor, apart from the interpreter's own."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []
        if DEVICE.type == "cpu":
            from triton.runtime.interpreter import GridExecutor

            monkeypatch.setattr(GridExecutor, "__call__", lambda *_: None)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names += [func.__name__] * isinstance(result, torch.Tensor)
        return result


def layer_of(scheme=FOUR, shape=(40, 1024), backend="auto", scale_dtype=torch.float16, seed=0):
    weight = random_weight(shape, scheme, scale_dtype, seed).to(DEVICE)
    if len(shape) == 3:
        layer = QuantExperts()
        layer.store(weight, torch.float16, backend)
        return layer
    return make_packed(Slot(torch.nn.Linear(*shape[::-1]).half().to(DEVICE)), weight, torch.float16, backend)


def rows(count, width=1024):
    return torch.randn(count, width).half().to(DEVICE)


def is_right(layer, x):
    return faults.difference(layer(x), REFERENCE.linear(x, layer.packed, layer.bias)) < 0.02


@pytest.mark.parametrize("scheme", [FOUR, Scheme(3, 64), *EIGHT_BIT], ids=str)
@pytest.mark.parametrize("count", [1, 16])
def test_decoding_is_one_matmul_and_no_other_work(scheme, count, launches, monkeypatch):
    layer, x = layer_of(scheme), rows(count)
    assert is_right(layer, x) and is_right(layer, x)
    launches.clear()
    monkeypatch.setattr(programs, "case_of", None)  # nothing is looked up again
    with Calls(monkeypatch) as calls:
        layer(x)
    *before, (kernel, grid) = launches
    assert [name for name, _ in before] == ["round_inputs"] * scheme.rounds_inputs
    assert kernel.endswith("gemv") or grid[2] > 1
    assert set(calls.names) <= {"empty", "new_empty"} and len(calls.names) <= 2 + scheme.rounds_inputs


@pytest.mark.parametrize("scheme", [FOUR, INT8], ids=str)
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_routed_projection_is_at_most_six_launches_and_calls(scheme, tokens, launches, monkeypatch):
    layer, x = layer_of(scheme, (2, 24, 256), "triton"), rows(tokens, 256)
    ids = torch.randint(2, (tokens, 2)).to(DEVICE)
    layer(x, ids, kernels.route(ids, 2, "triton"))
    launches.clear()
    with Calls(monkeypatch) as calls:
        order = kernels.route(ids, 2, "triton")
        routing_cost = len(launches) + len(calls.names)
        layer(x, ids, order)
    assert routing_cost == (2 if tokens > 1 else 0)
    assert len(launches) + len(calls.names) <= 6


@pytest.mark.parametrize("scheme", [FOUR, *EIGHT_BIT], ids=str)
@pytest.mark.parametrize(("tokens", "capability"), [(1, 90), (20, 90), (40, 90), (40, 86)])
def test_experts_in_half_precision_on_each_kind_of_tile(scheme, tokens, capability, launches, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(programs, "gpu_of", lambda device: Gpu(capability, 8))
    layer, x = (
        layer_of(scheme, (2, 24, 1024 if tokens == 1 else 256), "triton"),
        rows(tokens, 1024 if tokens == 1 else 256),
    )
    ids = torch.randint(2, (tokens, 2)).to(DEVICE)
    ids[0, 1] = 2
    weight = layer.packed
    if not programs.case_of(weight, None, x.dtype, ids.shape).rounds_inputs:
        weight = weight.replace(scheme=scheme._replace(activations=None), input_scale=None)
    for _ in range(2):  # the second call is bound
        assert (
            faults.difference(layer(x, ids, kernels.route(ids, 2, "triton")), REFERENCE.experts(x, weight, ids)) < 5e-3
        )
    kernel, grid = launches[-1]
    assert (kernel == "wide_gemv" or grid[2] > 1) == (tokens == 1)


def test_both_projections_share_one_routing(launches):
    model = tiny.load(HqqExtConfig(backend="triton"), "mixtral").to(DEVICE)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(20, 64, device=DEVICE)
    arguments = x, torch.randint(4, (20, 2), device=DEVICE), torch.rand(20, 2, device=DEVICE)
    experts(*arguments)
    launches.clear()
    found = experts(*arguments)
    assert [kernel for kernel, _ in launches] == ["sort_pairs", "gemm", "gemm"]
    hf_quant_ext.set_backend(model, "reference")
    assert faults.difference(found, experts(*arguments)) < 1e-4


def test_sorting_lists_each_pair_once_in_a_tile_of_its_expert():
    draw, sort = random.Random(0), sorting.build(DEVICE)
    for _ in range(12):
        count, pairs = draw.choice([1, 3, 8]), draw.choice([17, 64, 129, 1024, 2500])
        ids = torch.randint(-1, draw.choice([1, count + 2]), (pairs, 1))
        tile, keys = routing.tile_for(pairs, count), [e if 0 <= e < count else count for e in ids[:, 0].tolist()]
        for order in (sort(ids.to(DEVICE), count), routing.sort_pairs(ids, count)):
            tiles = [[pair for pair in part if pair >= 0] for part in order.view(-1, tile).tolist()]
            assert [pair for part in tiles for pair in part] == sorted(range(pairs), key=keys.__getitem__)
            assert all(len({keys[pair] for pair in part}) <= 1 for part in tiles)
            assert [part[0] if part else -1 for part in tiles] == order[::tile].tolist()


@pytest.mark.parametrize("scheme", [Scheme(2, 64), Scheme(4, 64), FP8], ids=str)
def test_the_gptq_kernel_rounds_as_plain_torch_does(scheme):
    top = scheme.qmax if scheme.is_integer else None
    columns, carry = torch.randn(2, 30, 37, device=DEVICE), torch.randn(2, 30, 30, device=DEVICE) / 8
    scales = (torch.rand(2, 21, 37, device=DEVICE) + 0.5) * 4 / (top or 400)
    zeros = torch.randint((top or 0) + 1, scales.shape, device=DEVICE).float()
    results = []
    for sweep in (triton_gptq.build(DEVICE, scheme), lambda *given: gptq_sweep(*given, scheme)):
        targets, weights = columns[:, 5:26] + 0.1, columns.clone()
        sweep(targets, weights[:, 5:26], carry[:, 5:26, 5:26], scales, zeros)
        results.append((targets, weights))
    assert (results[0][0] != results[1][0]).any(1).sum() <= 1  # a row may meet a tie
    assert (~torch.isclose(results[0][1], results[1][1], atol=1e-4)).any(1).sum() <= 1


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_the_gemv_keeps_its_precision_on_small_and_large_inputs(size, launches):
    layer, x = layer_of(), (size * rows(1).float())
    layer.bias = None
    assert faults.difference(layer(x), x.double() @ layer.dense(torch.float64).T) < 1e-5
    assert launches[-1][0] == "wide_gemv"


@pytest.mark.parametrize("junk", [0, -1, 1, 2**63 - 1, 0x5A3C96E1D2B47800 - 1])
def test_parts_are_added_whatever_their_memory_held(junk, monkeypatch):
    empty, scratches = torch.empty, []

    def dirty(*size, dtype=None, **options):
        tensor = empty(*size, dtype=dtype, **options)
        if dtype == torch.int64:
            scratches.append(tensor.fill_(junk))
        return tensor

    monkeypatch.setattr(torch, "empty", dirty)
    assert is_right(layer_of(), rows(3))
    assert scratches and all(scratch[0] == 0 for scratch in scratches)  # no count is left for a later launch to find


def test_a_bound_layer_follows_every_change_and_holds_no_memory():
    layer, x = layer_of(), rows(2)
    assert is_right(layer, x) and is_right(layer, x)
    for change in (
        lambda: layer.weight_scale.mul_(2),
        lambda: setattr(layer.weight_scale, "data", layer.weight_scale * 2),
        lambda: layer._parameters.update(layer_of(seed=1)._parameters),
        lambda: layer._parameters.update(bias=None),
    ):
        change()
        assert is_right(layer, x) and is_right(layer, x)
    for other in (rows(3), rows(4)[::2], rows(3).flatten()[1:2049].view(2, -1), x.float(), x[None], x[:0]):
        assert not len(other) or is_right(layer, other)
    assert is_right(copy.deepcopy(layer), x)
    with pytest.raises(ValueError, match="cannot take"):
        layer(rows(2, 512))
    if DEVICE.type == "cuda":  # the interpreter needs tensors, and not addresses
        storage = weakref.ref(layer.weight_packed.untyped_storage())
        layer._parameters["weight_packed"] = None
        gc.collect()
        assert storage() is None


def break_kernels(monkeypatch, how, which=lambda program: True):
    build = programs.build

    def broken(case, plan, device):
        program = build(case, plan, device)
        if which(program):
            if how == "build":
                raise RuntimeError("def gemm(...):\n    ^\nno such instruction")
            bind = program.bind
            program.bind = lambda *layer: lambda *given: how(bind(*layer)(*given))
        return program

    monkeypatch.setattr(programs, "build", broken)


def one_wrong_value(out):
    out[0, 0] += out.abs().max() / 4
    return out


@pytest.mark.filterwarnings("always::RuntimeWarning")
@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("build", "no such instruction"),
        (one_wrong_value, "differs from"),
        (lambda out: out * torch.nan, "differs from"),
    ],
)
def test_a_binary_that_fails_gives_way_with_one_warning(how, said, monkeypatch):
    """Only for the shape, rows and scales that are really used, which no check on a sample would meet."""

    def is_the_one(program):
        return (program.case.n, program.case.rows, program.case.scale_dtype) == (72, 32, torch.float32)

    layers = [layer_of(shape=(72, 256), scale_dtype=torch.float32, seed=seed) for seed in range(2)]
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        break_kernels(patch, how, lambda program: is_the_one(program) and program.plan.kernel == "gemm")
        assert is_right(layers[0], rows(1, 256)) and not caught
        assert all(is_right(layer, rows(20, 256)) for layer in layers * 2)
    [warning] = caught
    assert said in str(warning.message) and "Using the plan expand" in str(warning.message)
    matmul.forget()
    break_kernels(monkeypatch, how, is_the_one)
    with pytest.warns(RuntimeWarning, match=f"{said}.*slower torch kernels") as caught:
        assert all(is_right(layer, rows(21, 256)) for layer in layers * 2)
    assert len(caught) == 1
    with pytest.raises(BackendError, match=said):
        layer_of(shape=(72, 256), backend="triton", scale_dtype=torch.float32)(rows(20, 256))


def test_a_broken_triton_is_found_while_loading(monkeypatch):
    break_kernels(monkeypatch, "build")
    with pytest.warns(RuntimeWarning, match="no such instruction") as caught:
        model = tiny.load(HqqExtConfig(), device_map=str(DEVICE))
    assert len(caught) == 1
    assert {
        (row.kernel, "no such instruction" in row.reason) for row in hf_quant_ext.summary(model).layers if row.scheme
    } == {("reference", True)}
    with pytest.raises(BackendError, match="q_proj: the triton backend cannot run here"):
        hf_quant_ext.set_backend(model, "triton")


@pytest.mark.parametrize("scale", [0, torch.nan])
def test_a_weight_that_shows_nothing_neither_passes_nor_fails_a_kernel(scale, monkeypatch):
    layer = layer_of(backend="triton")
    layer.weight_scale.fill_(scale)
    layer.bias = None
    layer(rows(1))
    matmul.forget()
    break_kernels(monkeypatch, lambda out: out * 2)
    with pytest.raises(BackendError, match="differs from the reference by 100%"):
        layer(rows(1))


def test_a_t4_runs_eight_bit_layers_weight_only_and_is_told_to_use_float16(launches, monkeypatch):
    monkeypatch.setattr(programs, "gpu_of", lambda device: Gpu(75, 40))
    layer = layer_of(INT8, (16, 256))
    for x, kernel in ((rows(2, 256), "wide_gemv"), (rows(17, 256), "expand")):
        assert faults.difference(layer(x), torch.nn.functional.linear(x, layer.dense(), layer.bias)) < 2e-3
        assert launches[-1][0] == kernel
    with pytest.warns(RuntimeWarning, match="dtype=torch.float16 is much quicker") as caught:
        layer(rows(1, 256).bfloat16()), layer(rows(20, 256).bfloat16())
    assert len(caught) == 1


def test_running_out_of_memory_is_not_held_against_a_kernel(monkeypatch):
    def full_once(out):
        if failures:
            raise failures.pop()
        return out

    layer, failures = layer_of(), [torch.OutOfMemoryError()]
    break_kernels(monkeypatch, full_once)
    with pytest.raises(torch.OutOfMemoryError):
        layer(rows(1))
    assert is_right(layer, rows(1)) and layer.bound.call is not None


def test_nothing_is_checked_inside_a_capture_and_the_check_is_not_lost(launches, monkeypatch):
    layer, checks = layer_of(), []
    monkeypatch.setattr(matmul, "fault_of", lambda *given: checks.append(given))
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="inside a CUDA graph capture"):
        patch.setattr(first_launch, "is_capturing", lambda device: True)
        assert is_right(layer, rows(1)) and is_right(layer, rows(1))
    assert len(launches) == 2 and not checks
    layer(rows(1))
    assert len(checks) == 1


def test_a_binary_that_cannot_load_inside_a_capture_is_not_held_against_the_kernel(launches, monkeypatch):
    layer, init = layer_of(), launcher.Launcher.__init__
    monkeypatch.setattr(first_launch, "is_capturing", lambda device: True)
    monkeypatch.setattr(launcher.Launcher, "__init__", lambda *_, **__: 1 / 0)
    with pytest.raises(RuntimeError, match="Run the same shapes once before capturing"):
        layer(rows(1))
    monkeypatch.setattr(first_launch, "is_capturing", lambda device: False)
    monkeypatch.setattr(launcher.Launcher, "__init__", init)
    assert is_right(layer, rows(1)) and launches[-1][0] == "wide_gemv"


def test_threads_that_meet_a_new_kernel_check_it_once():
    gate, checks = threading.Barrier(4), []
    guarded = first_launch.FirstLaunch(
        "a job", DEVICE, {"a way": object}, lambda built: checks.append(threading.Event().wait(0.05))
    )
    threads = [threading.Thread(target=lambda: (gate.wait(), guarded.get())) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(checks) == 1


def test_the_backward_pass_expands_on_the_kernel(launches):
    layer, x = layer_of(), rows(2).requires_grad_()
    with torch.enable_grad():
        layer(x).sum().backward()
    assert launches[-1][0] == "expand"
    assert faults.difference(x.grad, kernels.dequantize(layer.packed).float().sum(0).expand(2, -1)) < 0.01


def test_a_compiled_moe_holds_its_routing_and_both_projections(launches):
    model = tiny.load(HqqExtConfig(backend="triton"), "mixtral").to(DEVICE)
    experts = model.model.layers[0].mlp.experts
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (3, 20, 23, 70):
        arguments = torch.randn(tokens, 64), torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)
        expected = experts(*(tensor.to(DEVICE) for tensor in arguments))
        launches.clear()
        assert torch.equal(compiled(*(tensor.to(DEVICE) for tensor in arguments)), expected)
        assert [kernel for kernel, _ in launches] == (
            ["sort_pairs", "gemm", "gemm"] if tokens > 8 else ["wide_gemv"] * 2
        )
