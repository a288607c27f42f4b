"""Every tensor and file of a source is quantized, carried over, or named in an error. None is invented."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModel

import tiny
from hf_quant_ext import CheckpointError, HqqExtConfig, convert, quantize, summary

LAYER = "model.layers.1.mlp.up_proj"


def with_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("marked", ["not at all", "by an unknown method"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.float16])
def test_codes_are_never_taken_for_weights(run, dtype, marked, tmp_path):
    def quantize(tensors):
        tensors[f"{LAYER}.weight"] = (tensors[f"{LAYER}.weight"] * 1000).to(dtype)
        tensors[f"{LAYER}.weight_scale"] = torch.tensor(0.001)

    method = None if marked == "not at all" else lambda config: config.update(quant_method="novel")
    source = tiny.edited(tiny.source(), tmp_path / "source", method, quantize)
    with pytest.raises(CheckpointError, match=f"quantized already.*{LAYER}"):
        tiny.load(HqqExtConfig(), folder=source)
    assert "quantized already" in run("quantize", source, tmp_path / "out", status=1).err
    run("inspect", source, status=1)


@pytest.mark.parametrize(
    "part", ["model.layers.1.", "layers.0.input_layernorm", "model.norm", "lm_head", "embed_tokens"]
)
def test_no_weight_is_invented(run, part, tmp_path):
    def remove(tensors):
        for key in [key for key in tensors if part in key]:
            del tensors[key]

    source = tiny.edited(tiny.source(), tmp_path / "source", tensors=remove)
    assert part in run("quantize", source, tmp_path / "out", status=1).err and not (tmp_path / "out").exists()
    assert part in run("inspect", source, status=1).out
    with pytest.raises(CheckpointError, match=f"no weights for .*{part}"):
        tiny.load(HqqExtConfig(), folder=source)


def test_a_source_without_a_pooler_gives_an_output_without_one(run, tmp_path):
    tiny.load(None, "bert", add_pooling_layer=False).save_pretrained(tmp_path / "source")
    assert "The source has no pooler" in run("quantize", tmp_path / "source", tmp_path / "out").err
    assert not [key for key in tiny.stored(tmp_path / "out") if "pooler" in key]


def test_layers_that_the_user_adds_or_leaves_out_are_allowed():
    assert len(tiny.schemes(tiny.load(HqqExtConfig(), "gpt2", add_cross_attention=True))) == 8
    with pytest.warns(UserWarning, match="fewer blocks than the checkpoint.*layers.1"):
        assert len(tiny.schemes(tiny.load(HqqExtConfig(), num_hidden_layers=1))) == 7


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_config_with_fewer_layers_than_the_file(run, family, tmp_path):
    source = with_config(tiny.edited(tiny.source(family), tmp_path / "source"), num_hidden_layers=1)
    tiny.load(HqqExtConfig(), family).save_pretrained(tmp_path / "packed")
    packed = with_config(tmp_path / "packed", num_hidden_layers=1)
    for command, folder in (("quantize", source), ("convert", packed)):
        assert "model.layers.1." in run(command, folder, tmp_path / "out", status=1).err
        assert "model.layers.1." in run("inspect", folder, status=1).out


@pytest.mark.parametrize("draft", ["mtp.layers.0", "model.layers.2"])
def test_draft_layers_are_carried_over_and_listed_as_not_quantized(run, draft, tmp_path):
    extra = {f"{draft}.mlp.up_proj.weight": torch.randn(128, 64), f"{draft}.enorm.weight": torch.randn(64)}
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    source = tiny.edited(tiny.source(), tmp_path / "source", tensors=lambda tensors: tensors.update(extra | stale))
    with_config(source, num_nextn_predict_layers=1)
    assert f"{draft}.mlp.up_proj" in run("quantize", source, tmp_path / "command").out
    model = tiny.load(HqqExtConfig(), folder=source)
    tiny.reload(model, tmp_path / "python").save_pretrained(tmp_path / "again")
    for to in ("awq", "bf16"):
        convert(tmp_path / "command", tmp_path / to, to)
    for name in ("command", "python", "again", "awq", "bf16"):
        stored = tiny.stored(tmp_path / name)
        assert tiny.same_tensors({key: stored[key] for key in extra}, extra) and not stale.keys() & stored.keys()
        run("inspect", tmp_path / name)
    assert f"{draft}.mlp.up_proj" in settings(tmp_path / "again")["ignore"]
    assert f"{draft}.mlp.up_proj" in settings(tmp_path / "awq")["modules_to_not_convert"]
    assert "saved without being quantized" in str(summary(model))
    assert torch.equal(tiny.output(tiny.load(folder=tmp_path / "again")), tiny.output(model))


@pytest.mark.parametrize("name", ["autoawq", "ct-w4a16-asym", "ct-fp8", "hqq-v4"])
def test_a_quantized_draft_layer_is_carried_over_as_its_values(name, tmp_path):
    source = tiny.edited(tiny.DATA / "other_tools" / name, tmp_path / "source")
    convert(source, tmp_path / "whole", "bf16")
    convert(with_config(source, num_hidden_layers=1, num_nextn_predict_layers=1), tmp_path / "out", "hqq_ext")
    expected, found = (
        {key: tensor.bfloat16() for key, tensor in tiny.stored(tmp_path / folder).items() if "layers.1." in key}
        for folder in ("whole", "out")
    )
    assert found.keys() == expected.keys() and all(tiny.distance(found[key], expected[key]) < 0.005 for key in found)


@pytest.mark.parametrize("way", ["dequantize", "quantize", "fine-tune"])
def test_draft_layers_outlast_what_is_done_in_memory(way, tmp_path):
    extra = {"mtp.layers.0.mlp.up_proj.weight": torch.randn(128, 64), "mtp.norm.weight": torch.randn(64)}
    source = tiny.edited(tiny.source(), tmp_path / "source", tensors=lambda tensors: tensors.update(extra))
    if way == "dequantize":
        model = tiny.load(HqqExtConfig(), folder=source).dequantize()
    elif way == "quantize":
        model = quantize(tiny.load(folder=source), HqqExtConfig())
    else:
        model = quantize(get_peft_model(tiny.load(HqqExtConfig(), folder=source), LoraConfig()), HqqExtConfig())
    for name in ("first", "second"):
        again = tiny.reload(model, tmp_path / name)
        assert tiny.same_tensors({key: tiny.stored(tmp_path / name)[key] for key in extra}, extra)
        assert torch.equal(tiny.output(again), tiny.output(model))
    assert hasattr(model, "hf_quantizer") == (way != "dequantize")


@pytest.mark.parametrize("fault", ["quantized already", "no weights for"])
def test_a_state_dict_is_accounted_for_as_files_are(fault):
    plain = tiny.load()
    tensors = plain.state_dict()
    if fault == "quantized already":
        tensors[f"{LAYER}.weight"] = (tensors[f"{LAYER}.weight"] * 1000).to(torch.float8_e4m3fn)
    else:
        tensors = {key: tensor for key, tensor in tensors.items() if "layers.1." not in key}
    with pytest.raises(CheckpointError, match=fault):
        type(plain).from_pretrained(None, config=plain.config, state_dict=tensors, quantization_config=HqqExtConfig())


def test_a_head_that_the_user_leaves_behind_is_not_carried(tmp_path):
    AutoModel.from_pretrained(tiny.source(), quantization_config=HqqExtConfig()).save_pretrained(tmp_path)
    assert "lm_head.weight" not in tiny.stored(tmp_path)


@pytest.mark.parametrize("kind", ["legacy", "bin", "variant", "sharded variant"])
def test_the_command_reads_what_from_pretrained_reads(run, kind, tmp_path):
    model, source = tiny.load(), tmp_path / "source"
    if "variant" in kind:
        model.save_pretrained(source, variant="fp32", max_shard_size="50KB" if "sharded" in kind else "1GB")
    else:
        model.config.save_pretrained(source)
        torch.save(model.state_dict(), source / "pytorch_model.bin", _use_new_zipfile_serialization=kind == "bin")
    tiny.byte_tokenizer().save_pretrained(source)
    run("quantize", source, tmp_path / "out")
    run("inspect", source)
    tiny.load(HqqExtConfig()).save_pretrained(tmp_path / "python")
    assert tiny.same_tensors(tiny.stored(tmp_path / "out"), tiny.stored(tmp_path / "python"))
    if kind == "variant":
        save_file({}, source / "model.other.safetensors")
        assert "(fp32, other)" in run("quantize", source, tmp_path / "second", status=1).err
        run("quantize", source, tmp_path / "second", "--variant", "fp32")
        assert [path.name for path in (tmp_path / "second").glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize(
    "damage",
    [
        {"settings": []},
        {"settings": {"nbits": "four"}},
        {"settings": {"colour": 1}},
        {"settings": {"calibration_data": "org/name"}},
        {"method": ["hqq"]},
        {"kept": {"output head": 7}},
        {"calibration": {"tokens": 5}},
        {"quality": {"kl": "low"}},
        {"license": "mit"},
        {"format_version": True},
    ],
    ids=str,
)
def test_a_wrong_type_under_our_key_is_named(run, damage, tmp_path):
    folder = tiny.edited(
        tiny.DATA / "released/0.1.0/pack-quantized", tmp_path, lambda config: config["hf_quant_ext"].update(damage)
    )
    with pytest.raises(CheckpointError, match=f"hf_quant_ext.*{next(iter(damage))}"):
        tiny.load(folder=folder)
    assert next(iter(damage)) in run("inspect", folder, status=1).out


def test_names_from_a_file_cannot_command_the_terminal(run, tmp_path):
    def rename(config):
        config["hf_quant_ext"]["kept"] = {"\x1b[2Jgone\x9b": ["lm_head"]}

    folder = tiny.edited(tiny.DATA / "released/0.1.0/pack-quantized", tmp_path, rename)
    for text in (run("inspect", folder).out, str(summary(tiny.load(folder=folder)))):
        assert r"\x1b[2Jgone\x9b" in text and "\x1b" not in text
    assert "\x1b" not in run("inspect", tmp_path / "\x1b[2J", status=1).err


def test_a_damaged_piece_is_done_again(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hf_quant_ext.tools.quantize_files._write_folder", lambda *_: open(tmp_path / "no/room", "w"))  # noqa: SIM115
        run("quantize", tiny.source(), tmp_path / "out", status=1)
    pieces = sorted((tmp_path / ".out.partial/pieces").iterdir())
    pieces[0].write_bytes(pieces[0].read_bytes()[:-9])
    pieces[1].write_bytes(b"")
    assert "Resuming" in run("quantize", tiny.source(), tmp_path / "out").err
    assert torch.equal(tiny.output(tiny.load(folder=tmp_path / "out")), tiny.output(tiny.load(HqqExtConfig())))


def test_an_encoder_that_sentence_transformers_saved_under_its_old_name(run, tmp_path):
    source = tiny.edited(tiny.source("bert"), tmp_path / "source")
    (source / "config.json").write_text((source / "config.json").read_text().replace("BertModel", "BertForMaskedLM"))
    assert "lacks" in run("quantize", source, tmp_path / "out", status=1).err
    (source / "modules.json").write_text("[]")
    run("quantize", source, tmp_path / "out")
    expected = tiny.load(HqqExtConfig(), "bert")
    assert torch.equal(tiny.output(tiny.load(None, "bert", tmp_path / "out")), tiny.output(expected))
