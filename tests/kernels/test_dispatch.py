import pytest
import torch

import hf_quant_kernels as kernels
from hf_quant_kernels import BackendError, Scheme, cpu, dispatch
from hf_quant_kernels.selfcheck import random_weight

WEIGHT = random_weight((16, 64), Scheme(4, 32), torch.float32)
RUN = cpu.CpuKernel.linear


def fail(*_):
    raise RuntimeError("no such instruction")


@pytest.fixture(autouse=True)
def _fresh_choices():
    dispatch.forget_choices()
    yield
    dispatch.forget_choices()


@pytest.mark.parametrize(
    ("target", "replacement", "said"),
    [
        ("CpuKernel.linear", lambda *given: RUN(*given) * 1.5, "differs from the reference by 50%"),
        ("CpuKernel.linear", lambda *given: RUN(*given) * torch.nan, "differs from the reference"),
        ("CpuKernel.linear", fail, "failed to build or launch .*no such instruction"),
        ("native.extension", None, "C extension was not built"),
    ],
)
def test_a_kernel_that_is_missing_or_wrong_is_replaced_with_one_warning(target, replacement, said, monkeypatch):
    monkeypatch.setattr(f"hf_quant_kernels.cpu.{target}", replacement)
    monkeypatch.setattr(cpu.native, "why_missing", "its C extension was not built")
    x = torch.randn(3, 64)
    with pytest.warns(RuntimeWarning, match=said) as caught:
        outputs = [kernels.linear(x, weight) for weight in (WEIGHT, random_weight((16, 64), WEIGHT.scheme, x.dtype))]
    assert len(caught) == 1
    assert torch.equal(outputs[0], x @ kernels.dequantize(WEIGHT).T)
    with pytest.raises(BackendError, match=said):
        kernels.linear(x, WEIGHT, backend="cpu")


def test_each_device_has_its_default():
    assert kernels.choose("auto", WEIGHT.scheme, 64, torch.float32, torch.device("cpu")).kernel.name == "cpu"
    assert [kernel.name for kernel in dispatch.KERNELS if kernel.serves(torch.device("cuda"))] == [
        "triton",
        "reference",
    ]


def test_results_do_not_depend_on_the_thread_count():
    weight, x, before = (
        random_weight((520, 512), Scheme(4, 64), torch.float32),
        torch.randn(9, 512),
        torch.get_num_threads(),
    )
    try:
        outputs = [(torch.set_num_threads(count), kernels.linear(x, weight))[1] for count in (1, 2, 5)]
    finally:
        torch.set_num_threads(before)
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize("backend", kernels.BACKENDS)
def test_an_unknown_number_format_never_runs_as_integers(backend):
    weight = WEIGHT.replace(scheme=WEIGHT.scheme._replace(number="fp4"))
    with pytest.raises(ValueError, match="number is 'fp4'"):
        weight.check()
    with pytest.raises(BackendError, match="fp4"):
        kernels.linear(torch.ones(1, 64), weight, backend=backend)
