"""The choice of a prefetch hint, on a clock that says what the test wants."""

import threading
import types

import pytest
import torch

import hf_quant_kernels as kernels
from hf_quant_kernels import Scheme
from hf_quant_kernels.cpu import native, prefetch
from hf_quant_kernels.selfcheck import random_weight

NAMES = {number: name for name, number in native.PREFETCH_HINTS.items()}


def hints_used(monkeypatch, seconds, known=None):
    """For each of 30 tokens."""
    state, used = types.SimpleNamespace(hint="l1", now=0.0), []

    def token():
        used.append(state.hint)
        state.now += seconds[state.hint]

    stand_in = types.SimpleNamespace(
        known_prefetch=lambda: known, use_prefetch=lambda n: setattr(state, "hint", NAMES[n])
    )
    monkeypatch.setattr(native, "extension", stand_in)
    monkeypatch.setattr(prefetch, "perf_counter", lambda: state.now)
    monkeypatch.setattr(prefetch, "is_chosen", threading.Event())
    trial = prefetch.PrefetchTrial()
    for _ in range(30):
        trial.run(token)
    return used


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [
        ((0.06, 0.045, 0.059), "l2"),
        ((0.06, 0.07, 0.05), "once"),
        ((0.06, 0.0595, 0.07), "l1"),
        ((1e-4, 5e-5, 1e-4), "l1"),
    ],
)
def test_a_clear_gain_on_a_large_model_wins(seconds, chosen, monkeypatch):
    used = hints_used(monkeypatch, dict(zip(("l1", "l2", "once"), seconds, strict=True)))
    assert set(used[:3]) == set(native.PREFETCH_HINTS) and used[24:] == [chosen] * 6
    assert prefetch.is_chosen.is_set() == (seconds[0] > 0.01)


def test_a_hint_that_is_far_slower_is_given_up_early(monkeypatch):
    assert hints_used(monkeypatch, {"l1": 0.1, "l2": 0.1, "once": 0.2}).count("once") == 2


def test_a_known_processor_is_not_measured(monkeypatch):
    assert set(hints_used(monkeypatch, {"l1": 1.0, "l2": 0.1, "once": 0.1}, known=0)) == {"l1"}


def test_no_hint_changes_a_result():
    weight, x, results = random_weight((96, 4096), Scheme(4, 64), torch.float32), torch.randn(1, 4096), []
    for hint in sorted(NAMES, key=lambda hint: hint == (native.extension.known_prefetch() or 0)):
        native.extension.use_prefetch(hint)
        results.append(kernels.linear(x, weight, backend="cpu"))
    assert len(results) == 3 and all(torch.equal(result, results[0]) for result in results)
    with pytest.raises(ValueError, match="no such prefetch hint"):
        native.extension.use_prefetch(3)
