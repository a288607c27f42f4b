"""Sources that are quantized already. The oracle is a float checkpoint of the same values."""

import json
import re
import weakref

import pytest
import torch
from transformers import BitsAndBytesConfig

import exporting
import tiny
from hf_quant_ext import Fp4ExtConfig, Fp8ExtConfig, HqqExtConfig, TrellisExtConfig, quantize, summary
from hf_quant_ext.checkpoints import folders
from hf_quant_ext.formats.section import DEQUANTIZED
from hf_quant_ext.nn import expanding

OTHERS = tiny.DATA / "other_tools"
OURS = {
    "fp8 blocks": ("llama", lambda: Fp8ExtConfig(weight_granularity="block")),
    "fp8 experts": ("qwen3_moe", Fp8ExtConfig),
    "mxfp4 experts": ("gpt_oss", lambda: Fp4ExtConfig("mxfp4", effort="fast")),
    "conv1d": ("gpt2", lambda: HqqExtConfig(8, effort="fast", lm_head_bits=8, embedding_bits=8)),
    "rotated": ("llama", lambda: HqqExtConfig(effort="fast", rotate=True, lm_head_bits=4)),
}


def source_of(name, folder):
    """With a tokenizer, and its family."""
    family = "llama"
    if name in OURS:
        family, config = OURS[name]
        tiny.load(config(), family).save_pretrained(folder)
    elif name == "nf4":
        tiny.needs("bitsandbytes")
        tiny.load(BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), device_map="cpu").save_pretrained(
            folder
        )
    else:
        tiny.edited(OTHERS / name, folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder, family


def float_copy(source, folder):
    model = folders.load(source, dtype=torch.float32).dequantize()
    delattr(model.config, DEQUANTIZED)
    model.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def ours(folder):
    return folders.load(folder, dtype=torch.float32)


@pytest.mark.parametrize("name", [*OURS, "nf4", "autoawq", "gptq-actorder", "ct-nvfp4a16", "modelopt-fp8", "hqq-v4"])
def test_every_way_in_gives_what_a_float_copy_does(name, run, tmp_path):
    source, family = source_of(name, tmp_path / "in")
    config = HqqExtConfig(3, 32, calib_size=2)
    expected = tiny.load(config, family, float_copy(source, tmp_path / "float"), dtype=torch.float32)
    run("quantize", source, tmp_path / "out", "--nbits", 3, "--group-size", 32, "--calib-size", 2, "--dtype", "float32")
    loaded = tiny.load(config, family, source, dtype=torch.float32)
    for model in (loaded, quantize(ours(source), config), ours(tmp_path / "out")):
        assert tiny.is_calibrated(model) and tiny.same_tensors(model.state_dict(), expected.state_dict())
        assert summary(model).notes[0].startswith("Its source was quantized already")
    stored = json.loads((source / "config.json").read_text())["quantization_config"]["quant_method"]
    assert f"Source | quantized already, as {stored}" in (tmp_path / "out/README.md").read_text().replace("\\", "")


@pytest.mark.parametrize(
    "settings",
    [{"effort": "fast"}, {"effort": "best"}, {"target_bits": 3.5}, {"modules_to_not_convert": "mlp"}],
    ids=str,
)
def test_other_work_does_too(settings, tmp_path):
    source, family = source_of("fp8 blocks", tmp_path / "in")
    config = HqqExtConfig(calib_size=2, calibration_data="builtin" if "target_bits" in settings else None, **settings)
    found, expected = (tiny.load(config, family, folder) for folder in (source, float_copy(source, tmp_path / "float")))
    assert tiny.same_tensors(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_no_float_copy_is_made(effort, run, monkeypatch, tmp_path):
    source, _ = source_of("fp8 blocks", tmp_path / "in")
    expand, alive, counts = expanding.ExpandingWeight._expand, [], []

    def counted(*args, **kwargs):
        alive.append(weakref.ref((dense := expand(*args, **kwargs)).untyped_storage()))
        counts.append(sum(storage() is not None for storage in alive))
        return dense

    monkeypatch.setattr(expanding.ExpandingWeight, "_expand", counted)
    monkeypatch.setattr("hf_quant_ext.quantization.float_store._spilled", None)
    run("quantize", source, tmp_path / "out", "--effort", effort)
    assert len(counts) >= 14 and max(counts) <= 2


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gptq-sym", HqqExtConfig(group_size=16)),
        ("autoawq", HqqExtConfig(group_size=16, effort="fast")),
        ("modelopt-nvfp4", Fp4ExtConfig("nvfp4")),
        ("ct-fp8", Fp8ExtConfig("dynamic")),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_layer_that_meets_the_request_keeps_its_values(name, config, tmp_path):
    source, _ = source_of(name, tmp_path / "in")
    model = tiny.reload(tiny.load(config, folder=source, dtype=torch.float32), tmp_path / "out")
    assert "14 layers kept their codes" in summary(model).notes[0]
    assert set(tiny.schemes(model).values()) == {config.scheme({})}
    assert tiny.same_tensors(model.dequantize().state_dict(), ours(source).dequantize().state_dict())


def test_the_others_are_calibrated_beside_those(tmp_path):
    before = tiny.load(HqqExtConfig(overrides={"mlp": {"nbits": 8}}))
    before.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    after, fast = (tiny.load(HqqExtConfig(4, effort=effort), folder=tmp_path) for effort in ("balanced", "fast"))
    assert {scheme.bits for scheme in tiny.schemes(after).values()} == {4}
    assert tiny.same_tensors(*(model.model.layers[1].self_attn.state_dict() for model in (before, after)))
    assert tiny.error(after, before) < tiny.error(fast, before)


@pytest.mark.parametrize(
    "config",
    [
        HqqExtConfig(8),
        Fp8ExtConfig(),
        HqqExtConfig(target_bits=4.5),
        HqqExtConfig(3, overrides={"o_proj": {"nbits": 5}}),
    ],
    ids=["hqq", "fp8", "target", "override"],
)
def test_more_bits_than_the_source_has_are_refused(config):
    with pytest.raises(ValueError, match=r"the source has,? 4"):
        tiny.load(config, folder=OTHERS / "gptq-sym")
    model = ours(OTHERS / "gptq-sym")
    before = tiny.output(model)
    with pytest.raises(ValueError, match=r"the source has,? 4"):
        quantize(model, config)
    assert torch.equal(tiny.output(model), before) and len(tiny.schemes(model)) == 14


def test_a_size_gives_no_layer_more_bits_than_its_source():
    with pytest.warns(UserWarning, match="of max_size are left"):
        model = tiny.load(HqqExtConfig(max_size="1MB"), folder=OTHERS / "gptq-sym")
    assert {scheme.bits for name, scheme in tiny.schemes(model).items() if "layers" in name} == {4}


def test_a_config_of_its_own_method_only_loads_unless_it_asks_for_more(run, tmp_path):
    tiny.load(HqqExtConfig(8, effort="fast")).save_pretrained(tmp_path / "in")

    def widths(config, folder=tmp_path / "in"):
        return {scheme.bits for scheme in tiny.schemes(tiny.load(config, folder=folder)).values()}

    for config in (HqqExtConfig(), HqqExtConfig(backend="reference"), HqqExtConfig(8, effort="fast")):
        with pytest.warns(UserWarning, match="its own settings are used"):
            assert widths(config) == {8}
    assert widths(HqqExtConfig(nbits=4)) == widths(HqqExtConfig(), OTHERS / "ct-fp8") == {4}
    assert widths(TrellisExtConfig()) <= {3, 4}
    run("quantize", tmp_path / "in", tmp_path / "out")
    assert widths(None, tmp_path / "out") == {4}


def test_a_folded_source_stays_marked_so():
    model = tiny.load(HqqExtConfig(3, 32), folder=OTHERS / "autoawq")
    assert model.config.quantization_config.to_dict()["hf_quant_ext"]["folded_before"]


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_damaged_source_is_refused(effort, tmp_path):
    source, _ = source_of("ct-fp8", tmp_path / "in")
    key = "model.layers.1.mlp.up_proj.weight_scale"
    damaged = tiny.edited(source, tmp_path / "bad", tensors=lambda found: found[key].fill_(torch.nan))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj hold NaN"):
        tiny.load(HqqExtConfig(effort=effort), folder=damaged)


def test_a_config_inside_the_text_config_is_replaced(tmp_path):
    tiny.load(Fp8ExtConfig(), "llava").save_pretrained(tmp_path / "in")
    config = json.loads((path := tmp_path / "in/config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    path.write_text(json.dumps(config))
    tiny.load(HqqExtConfig(), "llava", tmp_path / "in").save_pretrained(tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert "quantization_config" in config and "quantization_config" not in config["text_config"]


def test_a_gguf_file_gets_the_types_that_were_asked_for(run, tmp_path):
    config = HqqExtConfig(zero_point="float", effort="fast", lm_head_bits=4)
    exporting.saved(config, tmp_path / "in", hidden_size=256, intermediate_size=256)
    said = run("quantize", tmp_path / "in", tmp_path / "out.gguf", "--effort", "fast").out
    assert set(re.findall(r"^I?Q\d\w+", said, re.MULTILINE)) == {"Q4_K", "Q5_K", "Q6_K"}
