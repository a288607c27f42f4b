"""Takes each toy through quantize, save and load. test_seams.py runs this in a process of its own.

The toys are imported before transformers' quantizers, as a file in the package would be.
"""

# isort: off
from toy_codec import BytesCodec
from toy_number import VALUES, PowersConfig
from toy_solver import ToyConfig

# isort: on
import json

import pytest
import torch

import tiny
from hf_quant_ext import BackendError, HqqExtConfig, convert, set_backend, summary
from hf_quant_kernels import dispatch

DATA = tiny.token_ids(10, 64)
QUERY = "model.layers.0.self_attn.q_proj"
DOWN = {"llama": "model.layers.0.mlp.down_proj", "mixtral": "model.layers.0.mlp.experts.down_proj"}
FAMILIES = pytest.mark.parametrize("family", DOWN)


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@FAMILIES
@pytest.mark.parametrize(("data", "clip", "name"), [(None, 1, "absmax"), (DATA, 0.875, "clipped absmax")])
def test_a_solver(family, data, clip, name, tmp_path):
    model, plain = tiny.load(ToyConfig(calibration_data=data, effort="fast"), family), tiny.load(None, family)
    for path in (QUERY, DOWN[family]):
        layer, exact = model.get_submodule(path), plain.state_dict().get(path, plain.state_dict().get(f"{path}.weight"))
        torch.testing.assert_close(layer.packed.scales, exact.unflatten(-1, (-1, 32)).abs().amax(-1) * clip / 7)
    reopened = tiny.reload(model, tmp_path, family)
    assert isinstance(reopened.config.quantization_config, ToyConfig)
    assert torch.equal(tiny.output(reopened), tiny.output(model)) and tiny.share_lost(reopened, plain) < 0.35
    assert f"| Method | {name} |" in (tmp_path / "README.md").read_text()
    assert tiny.share_lost(tiny.load(ToyConfig(calibration_data=data), family), plain) < 0.35


@FAMILIES
@pytest.mark.parametrize("data", [None, DATA])
def test_a_number_format(family, data, tmp_path):
    dispatch.forget_choices()
    with pytest.warns(RuntimeWarning, match="does not run powers weights"):
        model = tiny.load(PowersConfig(calibration_data=data), family)
    layer = model.get_submodule(QUERY)
    values = layer.dense() / layer.packed.scales.repeat_interleave(32, 1)
    assert torch.equal(values.unique(), VALUES)
    reopened = tiny.reload(model, tmp_path, family)
    assert saved_config(tmp_path)["groups"][0]["scheme"]["number"] == "powers"
    assert {row.kernel for row in summary(reopened).layers if row.scheme} == {"reference"}
    assert torch.equal(tiny.output(reopened), tiny.output(model))
    assert tiny.share_lost(reopened, tiny.load(None, family)) < 0.5
    for backend in ("cpu", "triton"):
        with pytest.raises(BackendError, match="does not run powers weights"):
            set_backend(reopened, backend)


class BytesConfig(HqqExtConfig):
    def writer(self):
        return BytesCodec


@FAMILIES
def test_a_codec(family, tmp_path):
    model = tiny.load(BytesConfig(3), family)
    reopened = tiny.reload(model, tmp_path / "saved", family)
    assert saved_config(tmp_path / "saved")["quant_method"] == "bytes"
    assert tiny.stored(tmp_path / "saved")[f"{QUERY}.codes"].shape == (64, 64)
    assert torch.equal(tiny.output(reopened), tiny.output(model))
    convert(tmp_path / "saved", tmp_path / "standard")
    convert(tmp_path / "standard", tmp_path / "back", to="bytes")
    assert tiny.same_tensors(tiny.stored(tmp_path / "back"), tiny.stored(tmp_path / "saved"))
