"""Plans for the Triton kernels: every candidate is right, and what tuning chose is kept. Interpreted without a GPU."""

import json
import random

import pytest
import torch

pytest.importorskip("triton")

from hf_quant_kernels import Scheme, dequantize, faults
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.triton import TritonKernel, matmul, plans, programs, tuned, tuning
from hf_quant_kernels.triton.gpus import gpu_of
from idle_driver import TARGETS

pytestmark = pytest.mark.gpu

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
SHAPE, SCHEME = (24, 256), Scheme(4, 64)
CASE = plans.Case(*SHAPE, SCHEME, torch.float16, 16, gpu_of(DEVICE), torch.float16)
STAGES = plans.default(CASE).stages
GPUS = [gpu for gpu, _ in TARGETS.values()]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    faults.warn_once.cache_clear()
    matmul.forget()
    yield
    matmul.forget()


def tune(monkeypatch, seconds=lambda plan: 1 / plan.stages, **options):
    """With a clock that says what the test wants."""
    built, build = [], programs.build
    with monkeypatch.context() as patch:
        patch.setattr(programs, "build", lambda *given: built.append(given[1]) or build(*given))
        patch.setattr(tuning, "seconds", lambda *_: seconds(built[-1]))
        return list(tuning.tune(SHAPE, SCHEME, torch.float16, DEVICE, **{"buckets": [16]} | options))


def test_every_plan_covers_its_layer():
    generator = random.Random(0)
    for _ in range(3000):
        group = generator.choice([8, 32, 64, 96, 128, 512, None])
        scheme = Scheme(generator.randint(1, 8), group, generator.choice([0, 1, 1]))
        sizes = generator.randint(1, 20000), (group or 1) * generator.randint(1, 300)
        dtype = generator.choice([torch.float16, torch.bfloat16, torch.float32])
        case = plans.Case(*sizes, scheme, dtype, generator.choice(plans.BUCKETS), generator.choice(GPUS), dtype)
        for plan in plans.candidates(case):
            assert plan.split <= -(-case.k // plan.bk)
            assert plan.split == 1 or case.rows < plans.BUCKETS[-1]  # the last has no limit on its rows
            assert plan.kernel != "wide_gemv" or case.n % plan.bn == 0
            assert not plan.run or plan.bk % (4 * plans.codes_in_a_thread(case)) == plan.bn % (16 * plan.warps) == 0
        assert case.rows > 16 or plans.default(case).kernel != "expand"


@pytest.mark.parametrize("scheme", [SCHEME, Scheme(8, None, 1, "none", "int", "dynamic")], ids=str)
@pytest.mark.parametrize("gpu", [gpu for gpu in GPUS if gpu.has_tensor_cores], ids=str)
def test_k_is_split_to_fill_the_gpu(gpu, scheme):
    for rows in (32, 64) if scheme == SCHEME else (1, 16, 64):
        splits = []
        for count in (8, gpu.multiprocessors):
            case = plans.Case(4096, 4096, scheme, torch.half, rows, gpu._replace(multiprocessors=count), torch.half)
            plan = plans.default(case)
            splits.append(plan.split)
        assert splits[0] == 1
        assert plan.split * (4096 // plan.bn) * -(-rows // plan.bm) > 0.9 * gpu.multiprocessors


@pytest.mark.parametrize(
    ("scheme", "shape", "rows"),
    [
        (Scheme(4, 128), (70, 1408), 1),
        (Scheme(4, 64, 1, "float"), (16, 1344), 1),
        (Scheme(2, 64), (20, 4160), 1),
        (Scheme(8, 32), (8, 1056), 1),
        (Scheme(4, 64), (64, 1344), 11),
        (Scheme(4, None, 1, "none"), (32, 512), 16),
        (Scheme(4, 32), (130, 544), 33),
        (Scheme(2, 32), (1, 1280), 9),
        (Scheme(8, 64), (20, 640), 17),
        (Scheme(8, None, 1, "none"), (9, 200), 130),
        (trellis_scheme(3), (64, 1024), 3),
    ],
)
def test_every_candidate_for_every_gpu_gives_the_product(scheme, shape, rows):
    weight = random_weight(shape, scheme, torch.float16).to(DEVICE)
    x, bias = torch.randn(rows, shape[1]).half().to(DEVICE), torch.randn(shape[0]).half().to(DEVICE)
    expected = x.double() @ dequantize(weight, torch.float64).T + bias
    case = programs.case_of(weight, bias, x.dtype, (rows,))
    candidates = {
        plan for gpu in ([case.gpu] if x.is_cuda else GPUS) for plan in plans.candidates(case._replace(gpu=gpu))
    }
    assert rows > 64 or any(plan.split > 1 for plan in candidates)
    # The interpreter has no stages.
    for plan in {plan if x.is_cuda else plan._replace(stages=3) for plan in candidates}:
        found = programs.build(case, plan, DEVICE).bind(weight, bias, (rows,))(x, None, None)
        assert (found - expected).norm() < 2e-3 * expected.norm(), plan


def test_the_fastest_is_saved_and_serves_its_whole_bucket(monkeypatch):
    [result] = tune(monkeypatch)
    assert result.plan.stages == STAGES + 1 and result.speedup == pytest.approx((STAGES + 1) / STAGES)
    assert tune(monkeypatch, seconds=None) == [result._replace(speedup=None)]
    used, bind, weight = [], programs.Gemm.bind, random_weight(SHAPE, SCHEME, torch.float16).to(DEVICE)
    monkeypatch.setattr(matmul, "fault_of", lambda *_: None)
    monkeypatch.setattr(programs.Gemm, "bind", lambda self, *given: used.append(self.plan) or bind(self, *given))
    for rows in (2, 11, 16, 17):
        TritonKernel().linear(torch.ones(rows, 256, dtype=torch.float16, device=DEVICE), weight, None)
    assert used == [result.plan] * 3 + [plans.default(CASE._replace(rows=32))]


def test_tuning_again_keeps_other_results_and_ignores_small_gains(monkeypatch):
    tune(monkeypatch, buckets=[1, 16])
    [result] = tune(monkeypatch, lambda plan: 1 - 0.01 * plan.stages, again=True)
    assert result.plan == plans.default(CASE) == tuned.plan_for(CASE, DEVICE)
    assert tuned.plan_for(CASE._replace(rows=1), DEVICE).stages == STAGES + 1


def test_a_wrong_candidate_stops_tuning(monkeypatch):
    bind = programs.Gemm.bind

    def wrong(self, *layer):
        return lambda *given: bind(self, *layer)(*given) * (1 + self.plan.stages - STAGES)

    monkeypatch.setattr(programs.Gemm, "bind", wrong)
    with pytest.raises(RuntimeError, match=rf"stages {STAGES + 1} cannot run .* differs from the reference"):
        tune(monkeypatch)
    assert not tuned.path_for(DEVICE).exists()


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff{", json.dumps({str(CASE): "gemm 16x64x64, split 3"}).encode()])
def test_a_damaged_file_gives_the_default_with_a_warning_and_is_replaced(content, monkeypatch):
    path = tuned.path_for(DEVICE)
    path.parent.mkdir()
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match=path.name):
        assert tuned.plan_for(CASE, DEVICE) == plans.default(CASE)
    assert tune(monkeypatch)[0].plan == tuned.plan_for(CASE, DEVICE) != plans.default(CASE)
