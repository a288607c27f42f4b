import json
import sys
import warnings

import pytest
import torch

import simulated_gpu
from hf_quant_ext.cli import main
from hf_quant_kernels import cpu, diagnosis, dispatch

NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine without a GPU")


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setattr(diagnosis, "TIMED_SHAPE", (64, 256))
    monkeypatch.setattr(diagnosis, "_COPIES", 1)

    def command(*flags):
        monkeypatch.setattr(sys, "argv", ["hf-quant-ext", "doctor", *flags])
        dispatch.forget_choices()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as end:
            main()
        dispatch.forget_choices()
        printed = capsys.readouterr()
        return end.value.code or 0, json.loads(printed.out) if flags else printed.out + printed.err

    return command


@pytest.mark.gpu
def test_a_sound_machine(doctor):
    status, report = doctor("--json")
    assert (status, report["ok"], report["warnings"]) == (0, True, [])
    assert report["versions"]["torch"] == torch.__version__
    assert [device["kernel"] for device in report["devices"]] == ["cpu", *["triton"] * torch.cuda.device_count()]
    for device in report["devices"]:
        assert len(device["checks"]) >= len(diagnosis.SCHEMES) and not any(c["problem"] for c in device["checks"])
        assert [timing["rows"] for timing in device["timings"] if timing["ours"] > 0 and timing["dense"] > 0] == [1, 16]


@NO_GPU
def test_only_wrong_numbers_are_a_failure(doctor, monkeypatch):
    linear = cpu.CpuKernel.linear
    with monkeypatch.context() as patch:
        patch.setattr(cpu.CpuKernel, "linear", lambda self, x, w, b: linear(self, x, w, b) * (1 + (w.scheme.bits == 3)))
        status, text = doctor()
    assert status == 1 and text.count("WRONG: it differs from the reference") == 1
    with monkeypatch.context() as patch:
        patch.setattr(cpu.CpuKernel, "linear", lambda *_: 1 / 0)
        status, text = doctor()
    assert status == 0 and "failed to build or launch (ZeroDivisionError" in text
    monkeypatch.setattr(cpu.native, "extension", None)
    monkeypatch.setattr(cpu.native, "why_missing", "its C extension was not built")
    status, text = doctor()
    assert status == 0 and "run on the reference kernel" in text and "C extension was not built" in text


@NO_GPU
def test_on_a_gpu_a_fallback_hides_no_wrong_kernel(doctor, monkeypatch):
    from hf_quant_kernels.triton import programs

    monkeypatch.setattr(diagnosis, "SCHEMES", (diagnosis.SCHEMES[0], diagnosis.SCHEMES[6]))
    monkeypatch.setattr(diagnosis, "_CHECKED_SHAPE", (16, 256))
    monkeypatch.setattr(diagnosis, "seconds", diagnosis.eager_seconds)  # there are no graphs to simulate
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    bind = programs.RoundedGemm8.bind
    monkeypatch.setattr(programs.RoundedGemm8, "bind", lambda *layer: lambda *given: -bind(*layer)(*given))
    with simulated_gpu.devices():
        status, report = doctor("--json")
    gpu = report["devices"][1]
    assert (status, gpu["device"], gpu["kernel"], gpu["about"]["architecture"]) == (1, "cuda:0", "triton", "sm_90")
    assert [check["wrong"] for check in gpu["checks"]] == [False, True, False, False]
    assert all(timing["ours_in_a_graph"] for timing in gpu["timings"])


@NO_GPU
def test_apple_is_told_what_it_lacks(doctor):
    with simulated_gpu.devices("mps"):
        status, text = doctor()
    assert status == 0 and text.count("has no float8") == 2 and "no fast kernels for mps" in text
