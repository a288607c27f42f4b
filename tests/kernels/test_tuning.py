"""Plans for the Triton kernels: every candidate is right, and what tuning chose is kept. Interpreted without a GPU."""

import json
import random

import pytest
import torch

pytest.importorskip("triton")

from hf_quant_kernels import Scheme, dequantize
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.triton import launch, plans, tuned, tuning

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
SHAPE, SCHEME = (24, 256), Scheme(4, 64)
CASE = plans.Case(*SHAPE, SCHEME, torch.float16, 16, False)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuned.forget()
    yield
    tuned.forget()


def tune(monkeypatch, seconds=lambda plan: 1 / plan.stages, **options):
    """With a clock that says what the test wants."""
    launched, linear = [], launch.linear
    with monkeypatch.context() as patch:
        patch.setattr(launch, "linear", lambda *given: launched.append(given[3]) or linear(*given))
        patch.setattr(tuning, "seconds", lambda *_: seconds(launched[-1]))
        return list(tuning.tune(SHAPE, SCHEME, torch.float16, DEVICE, **{"buckets": [16]} | options))


def test_every_plan_covers_its_layer():
    generator = random.Random(0)
    for _ in range(3000):
        group = generator.choice([8, 32, 64, 96, 128, 512, None])
        scheme = Scheme(generator.randint(1, 8), group, generator.choice([0, 1, 1]))
        sizes = generator.randint(1, 20000), (group or 1) * generator.randint(1, 300)
        dtype = generator.choice([torch.float16, torch.bfloat16, torch.float32])
        case = plans.Case(*sizes, scheme, dtype, generator.choice(plans.BUCKETS), False)
        assert all(-(-case.k // plan.bk) % (plan.split * plan.unroll) == 0 for plan in plans.candidates(case))
        assert plans.tiled(case, programs=1).split == 1


@pytest.mark.parametrize(
    ("scheme", "shape", "rows"),
    [(Scheme(4, 128), (70, 4096), 1), (Scheme(2, 32), (1, 2048), 9), (Scheme(8, None, 1, "none"), (9, 200), 130)],
)
def test_every_candidate_gives_the_product(scheme, shape, rows):
    weight = random_weight(shape, scheme, torch.float16).to(DEVICE)
    x, bias = torch.randn(rows, shape[1]).half().to(DEVICE), torch.randn(shape[0]).half().to(DEVICE)
    expected = x.double() @ dequantize(weight, torch.float64).T + bias
    candidates = plans.candidates(launch.case_of(x, weight, rows))
    assert rows > 16 or any(plan.unroll > 1 and plan.split > 1 for plan in candidates)
    for plan in candidates:
        assert (launch.linear(x, weight, bias, plan) - expected).norm() < 2e-3 * expected.norm(), plan


def test_the_fastest_is_saved_and_serves_its_whole_bucket(monkeypatch):
    [result] = tune(monkeypatch)
    assert result.plan.stages == 4 != plans.default(CASE).stages and result.speedup == pytest.approx(4 / 3)
    assert tune(monkeypatch, seconds=None) == [result._replace(speedup=None)]
    used, weight = [], random_weight(SHAPE, SCHEME, torch.float16).to(DEVICE)
    monkeypatch.setattr(launch, "_gemm", lambda *given: used.append(given[-1]))
    for rows in (2, 11, 16, 17):
        launch.linear(torch.ones(rows, 256, dtype=torch.float16, device=DEVICE), weight, None)
    assert used == [result.plan] * 3 + [plans.default(CASE._replace(rows=32))]


def test_tuning_again_keeps_other_results_and_ignores_small_gains(monkeypatch):
    tune(monkeypatch, buckets=[1, 16])
    [result] = tune(monkeypatch, lambda plan: 1 - 0.01 * plan.stages, again=True)
    assert result.plan == plans.default(CASE) == tuned.plan_for(CASE, DEVICE)
    assert tuned.plan_for(CASE._replace(rows=1), DEVICE).stages == 4


def test_a_wrong_candidate_stops_tuning(monkeypatch):
    linear = launch.linear
    monkeypatch.setattr(launch, "linear", lambda *given: linear(*given) * (given[3].stages - 2))
    with pytest.raises(RuntimeError, match=r"stages 4 differs from the reference"):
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
