"""Runs release 0.1.0 from the git history, in this environment, and compares it with the checkout."""

import functools
import os
import pickle
import subprocess
from pathlib import Path

import pytest
import torch

import hf_quant_ext
import tiny

ROOT, RELEASE = Path(__file__).parents[1], "b1bd8ae"
CASES = {
    "hqq": "HqqExtConfig()",
    "float zeros": "HqqExtConfig(3, 32, 0, 'float')",
    "head": "HqqExtConfig(lm_head_bits=8)",
    "calibrated": "HqqExtConfig(calibration_data=DATA)",
    "target": "HqqExtConfig(target_bits=3.5, calibration_data=DATA)",
    "awq": "AwqExtConfig(group_size=64, calibration_data=DATA)",
    "w8a8": "W8A8ExtConfig()",
    "static": "W8A8ExtConfig('static', 'tensor', calibration_data=DATA)",
    "fp8": "Fp8ExtConfig()",
    "cache": "Fp8ExtConfig('static', 'channel', ['k_proj', 'v_proj'], calibration_data=DATA)",
}
FAMILIES = ("gemma", "mixtral")
DATA = tiny.token_ids(10, 64)
SCRIPT = """
import pickle, sys, torch, hf_quant_ext
from pathlib import Path
from transformers import AutoModelForCausalLM
from hf_quant_ext import *

out = Path(sys.argv[1])
assert hf_quant_ext.__file__.startswith(str(out))
torch.set_num_threads(1)
cases, sources, DATA = pickle.loads((out / "work").read_bytes())
for family, source in sources.items():
    for name, code in cases.items():
        config = eval(code)
        model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
        model.save_pretrained(out / family / name)
"""

pytestmark = pytest.mark.xdist_group("release")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    out = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, "hf_quant_ext", "kernels", "setup.py"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the git history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=out, check=True)
    (out / "work").write_bytes(pickle.dumps((CASES, {family: tiny.source(family) for family in FAMILIES}, DATA)))
    tiny.python(SCRIPT, out, cwd=out, env=os.environ | {"PYTHONPATH": str(out / "kernels")})
    return out


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", CASES)
def test_fast_saves_the_same_tensors(released, one_thread, family, name, tmp_path):
    kinds = [name for name in hf_quant_ext.__all__ if name.endswith("Config")]
    names = {kind: functools.partial(getattr(hf_quant_ext, kind), effort="fast") for kind in kinds}
    model = tiny.load(eval(CASES[name], names | {"DATA": DATA}), family)
    model.save_pretrained(tmp_path / "now")
    expected = tiny.stored(released / family / name)
    assert tiny.same_tensors(tiny.stored(tmp_path / "now"), expected)


def test_it_opens_what_the_new_settings_save(released, tmp_path):
    folder, logits = tiny.reading_bytes("llama", tmp_path / "float"), {}
    for number, settings in enumerate([{}, {"effort": "fast"}, {"fold_scales": True}, {"embedding_bits": 8}]):
        model = tiny.load(hf_quant_ext.HqqExtConfig(**settings, backend="reference"), folder=folder)
        model.save_pretrained(tmp_path / str(number))
        logits[tmp_path / str(number)] = model(torch.arange(24)[None]).logits
    code = """
import sys, torch, hf_quant_ext, transformers
assert not hasattr(hf_quant_ext.HqqExtConfig(), "effort")
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    hf_quant_ext.set_backend(model, "reference")
    torch.save(model(torch.arange(24)[None]).logits.detach(), f"{folder}/logits")
"""
    tiny.python(code, *logits, cwd=released, env=os.environ | {"PYTHONPATH": str(released / "kernels")})
    assert all(tiny.distance(torch.load(place / "logits"), ours) < 1e-5 for place, ours in logits.items())
