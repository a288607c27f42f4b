import json
import os

import pytest
import torch

import tiny
from hf_quant_ext import CheckpointError, HqqExtConfig, convert, set_backend
from hf_quant_ext.checkpoints.ownership import enabled

OTHERS = tiny.DATA / "other_tools"


def values(folder, family="llama"):
    with enabled():
        model = tiny.load(None, family, folder, dtype=torch.float32)
    return dict(sorted((model.dequantize() if hasattr(model, "hf_quantizer") else model).state_dict().items()))


def method(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config", {}).get("quant_method")


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("autoawq", "compressed-tensors"),
        ("ct-w4a16", "awq"),
        ("ct-w4a16-asym", "awq"),
        ("hqq-v4-axis0", "hqq_ext"),
        ("ct-fp8", "hqq_ext"),
        ("ct-w8a8-static", "compressed-tensors"),
    ],
)
def test_exact_where_the_target_holds_the_values(name, to, tmp_path):
    result = convert(OTHERS / name, tmp_path / "out", to)
    assert (result.changed_layers, result.added_error, method(tmp_path / "out")) == ([], 0, to)
    assert tiny.same_tensors(values(tmp_path / "out"), values(OTHERS / name))


@pytest.mark.parametrize("family", ["gemma", "mixtral"])
def test_narrower_codes_and_mixed_groups_fit_awq_exactly(family, tmp_path):
    config = HqqExtConfig(
        nbits=3, overrides={"o_proj": {"group_size": 32}, "layers.0": {"group_size": None}}, lm_head_bits=4
    )
    tiny.load(config, family).save_pretrained(tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out", "awq").added_error == 0
    assert tiny.same_tensors(values(tmp_path / "out", family), values(tmp_path / "in", family))


@pytest.mark.parametrize(("name", "to"), [("hqq-v4", "compressed-tensors"), ("hqq-v4-axis0", "awq"), ("ct-fp8", "awq")])
def test_otherwise_it_refuses_or_reports_the_error_that_it_added(name, to, tmp_path):
    with pytest.raises(CheckpointError, match=r"cannot hold .* exactly"):
        convert(OTHERS / name, tmp_path / "out", to)
    assert not list(tmp_path.iterdir())
    result = convert(OTHERS / name, tmp_path / "out", to, requantize=True)
    after, before = (
        torch.cat([t.flatten() for k, t in values(f).items() if "proj" in k]) for f in (tmp_path / "out", OTHERS / name)
    )
    assert result.added_error == pytest.approx(tiny.distance(after, before), rel=1e-3)
    assert 0 < result.added_error < 0.12 and len(result.changed_layers) == 14 and method(tmp_path / "out") == to


def test_to_plain_bf16(tmp_path):
    result = convert(OTHERS / "hqq-v4", tmp_path / "out", "bf16")
    assert method(tmp_path / "out") is None and 0 < result.added_error < 0.003
    assert tiny.same_tensors(
        tiny.stored(tmp_path / "out"), {key: t.bfloat16() for key, t in values(OTHERS / "hqq-v4").items()}
    )


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_qmodel_folder_that_the_hqq_library_wrote(family, tmp_path):
    tiny.needs("hqq")
    from hqq.core.quantize import BaseQuantizeConfig
    from hqq.models.hf.base import AutoHQQHFModel

    theirs = tiny.load(None, family)
    AutoHQQHFModel.quantize_model(theirs, BaseQuantizeConfig(3, 32), compute_dtype=torch.float32, device="cpu")
    AutoHQQHFModel.save_quantized(theirs, str(tmp_path / "in"))
    convert(tmp_path / "in", tmp_path / "out", "hqq_ext")
    model = tiny.load(None, family, tmp_path / "out")
    set_backend(model, "reference")
    assert tiny.distance(tiny.output(model), tiny.output(theirs)) < 1e-5


def test_a_pickles_code_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = tiny.edited(tiny.source(), tmp_path / "in")
    torch.save({"lm_head": {"weight": MakesAFolder()}}, source / "qmodel.pt")
    with pytest.raises(CheckpointError, match="code would have to run"):
        convert(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_bad_requests(tmp_path):
    with pytest.raises(ValueError, match="must be one of"):
        convert(OTHERS / "autoawq", tmp_path / "out", "onnx")
    with pytest.raises(ValueError, match="not quantized"):
        convert(tiny.source(), tmp_path / "out")
    source = tiny.edited(OTHERS / "autoawq", tmp_path / "in")
    with pytest.raises(ValueError, match="never replaced"):
        convert(source, source, overwrite=True)
