"""Apple's and Intel's GPUs, simulated. They have no fast kernels, and Apple's has no float64 or float8."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers.core_model_loading as loader

import hf_quant_ext
import hf_quant_kernels as kernels
import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig
from hf_quant_kernels import BackendError, Scheme
from hf_quant_kernels.selfcheck import random_weight

DATA = tiny.token_ids(4, 32, seed=1).tolist()
CONFIGS = {
    "hqq": lambda **more: HqqExtConfig(**more),
    "awq": lambda **more: AwqExtConfig(group_size=32, calibration_data=DATA, **more),
    "self": lambda **more: HqqExtConfig(target_bits=4, calib_size=2, **more),
    "w8a8": lambda **more: W8A8ExtConfig("static", calibration_data=DATA, **more),
    "fp8": lambda **more: Fp8ExtConfig("static", calibration_data=DATA, **more),
}
JOBS = [("mps", name, "llama") for name in ("hqq", "awq", "self", "w8a8")]
JOBS += [("mps", "awq", "mixtral"), ("xpu", "self", "llama"), ("xpu", "fp8", "llama")]


@pytest.mark.parametrize(("kind", "method", "family"), JOBS)
def test_they_quantize_as_the_cpu_does_and_say_once_what_is_quicker(
    simulated, kind, method, family, tmp_path, monkeypatch
):
    with simulated(kind), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = tiny.load(CONFIGS[method](), family, device_map=kind)
        model.generate(tiny.token_ids(1, 4).to(kind), max_new_tokens=2)
        assert {parameter.device.type for parameter in model.parameters()} == {kind}
        assert f"no fast kernels for {kind}" in str(hf_quant_ext.summary(model))
        model.save_pretrained(tmp_path / "there")
    [said] = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert f"no fast kernels for {kind}" in said and 'device="cpu"' in said
    # They calibrate in plain torch, and the C code rounds otherwise.
    monkeypatch.setattr("hf_quant_kernels.gptq.native", SimpleNamespace(extension=None))
    monkeypatch.setattr("hf_quant_ext.calibration.capture.runner._MOST_BITS_IN_C", 0)
    tiny.load(CONFIGS[method](), family).save_pretrained(tmp_path / "here")
    assert tiny.same_tensors(tiny.stored(tmp_path / "there"), tiny.stored(tmp_path / "here"))


def test_fp8_on_apple_is_refused_by_name_before_any_work(simulated, monkeypatch, tmp_path):
    model = tiny.load(Fp8ExtConfig())
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(loader, "_materialize_copy", lambda *_: pytest.fail("a weight was read"))
    with simulated("mps"), torch.no_grad():
        for attempt in (
            lambda: tiny.load(Fp8ExtConfig(), device_map="mps"),
            lambda: tiny.load(Fp8ExtConfig(), device_map="auto"),
            lambda: tiny.load(None, folder=tmp_path, device_map="mps"),
            lambda: model.to("mps")(tiny.token_ids().to("mps")),
        ):
            with pytest.raises(BackendError, match=r"Apple's GPU \(mps\) has no float8"):
                attempt()


def test_the_reference_takes_a_large_layer_in_few_calls(simulated, monkeypatch):
    weight, calls = random_weight((14336, 4096), Scheme(1, 64), torch.bfloat16), []
    monkeypatch.setattr(
        "hf_quant_kernels.reference._stored_rows",
        lambda w, rows: calls.append(rows) or rows.new_zeros(len(rows), 4096, dtype=torch.float32),
    )
    with simulated("mps"):
        kernels.linear(torch.ones(1, 4096, dtype=torch.bfloat16, device="mps"), weight.to("mps"), backend="reference")
    assert len(calls) == 2
