"""`--like`, on templates that are changed as converters change weights, or as accidents do."""

import json
import random
import shutil

import gguf
import numpy
import psutil
import pytest
import torch

import exporting
import llama_programs
import tiny
from exporting import rewritten, values_in
from hf_quant_ext import CheckpointError, HqqExtConfig
from hf_quant_ext.checkpoints.gguf_file import GgufFile
from hf_quant_ext.exporters.gguf.lines import LineIndex
from hf_quant_ext.quantization.job import QuantizationJob

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.06}
DOWN, UP, NORM = "blk.0.ffn_down.weight", "blk.0.ffn_up.weight", "blk.0.ffn_norm.weight"
FAST = ("--gguf-type", "q4_0", "--effort", "fast")


@pytest.fixture(scope="module")
def source():
    return exporting.source(**WIDE)


@pytest.fixture(scope="module")
def plain(source, tmp_path_factory):
    return exporting.float_gguf(source, tmp_path_factory.mktemp("plain") / "float.gguf")


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("seed", range(10))
def test_lines_are_found_wherever_they_were_moved(seed):
    draw, weights = (
        random.Random(seed),
        {"a": torch.randn(40, 96), "b": torch.randn(3, 24, 96), "c": torch.randn(96, 50)},
    )
    weights["a"][5:20] = weights["a"][4] * (1 + 0.1 * torch.rand(15, 96))  # equal signs, as unused tokens have
    lines = torch.cat([weights["a"], *weights["b"], weights["c"].T])
    picked, factor = torch.randperm(len(lines))[:120], draw.choice([1, 0.01, 7])
    tensor = torch.cat([lines[picked] * factor, torch.zeros(8, 96)]).to(draw.choice([torch.bfloat16, torch.float16]))
    by_columns = draw.random() < 0.5
    match = LineIndex(weights).match(tensor.T.contiguous() if by_columns else tensor.view(2, 64, 96))
    found = torch.zeros(128, 96)
    for (name, number, is_column), places, own, factors in match.runs:
        matrix = weights[name][number] if name == "b" else weights[name]
        found[places] = (matrix.T if is_column else matrix)[own] * factors[:, None]
    assert (match.by_columns, match.padding) == (by_columns, 8) and error(found, tensor.float()) < 0.004
    tensor[draw.randrange(120)] *= 1 + 0.1 * torch.rand(96)
    assert LineIndex(weights).match(tensor) is None


def test_a_copied_block_keeps_its_own_source():
    weight = torch.randn(32, 64)
    index = LineIndex({"first": weight, "copy": weight})
    assert [index.match(weight).runs[0].source.name for _ in range(3)] == ["first", "copy", "first"]


def test_it_gives_the_codes_that_we_write_by_ourselves(source, plain, run, tmp_path):
    run("quantize", source, tmp_path / "own.gguf", "--gguf-type", "Q3_K_M")
    run("quantize", source, tmp_path / "like.gguf", "--gguf-type", "q3_k_m", "--like", plain)
    torch.testing.assert_close(values_in(tmp_path / "like.gguf"), values_in(tmp_path / "own.gguf"), rtol=0, atol=0)
    own, like = (gguf.GGUFReader(tmp_path / name).fields for name in ("own.gguf", "like.gguf"))
    assert own.keys() == like.keys() and like["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q3_K_M
    assert all(own[key].contents() == like[key].contents() for key in own if key != "general.name")


def test_what_a_converter_does_to_weights(source, plain, run, tmp_path):
    order = torch.randperm(256)

    def change(values):
        values[DOWN] = values[DOWN][:, order]
        values["blk.0.attn_output.weight"] = values["blk.0.attn_output.weight"].T
        values[UP] = torch.cat([values.pop("blk.0.ffn_gate.weight") * 0.05, values[UP]])
        values["token_embd.weight"] = torch.cat([values["token_embd.weight"], torch.zeros(4, 256)])
        values["blk.1.nextn.eh_proj.weight"] = torch.randn(32, 512)
        values[NORM] = values[NORM] + 1

    like = rewritten(plain, tmp_path / "float.gguf", change)
    printed = run("quantize", source, tmp_path / "out.gguf", "--like", like, "--gguf-type", "q5_k").out
    assert "lacks them: blk.1.nextn.eh_proj.weight." in printed and "rows: blk.0.attn_output.weight." in printed
    found, wanted = values_in(tmp_path / "out.gguf"), values_in(like)
    assert all(0.02 < error(found[x], wanted[x]) < 0.15 for x in wanted if wanted[x].dim() > 1 and x != "output.weight")
    assert error(found[UP][:256], wanted[UP][:256]) < 0.1 and not found["token_embd.weight"][-4:].any()
    assert torch.equal(found[NORM], wanted[NORM])


def test_a_vocabulary_may_lose_its_padding(source, plain, run, tmp_path):
    name = "token_embd.weight"
    like = rewritten(plain, tmp_path / "float.gguf", lambda values: values.update({name: values[name][:-8]}))
    run("quantize", source, tmp_path / "out.gguf", "--like", like, *FAST)
    assert (
        not values_in(like)[name][0].any()
        and error(values_in(tmp_path / "out.gguf")[name], values_in(like)[name]) < 0.1
    )


def test_rows_may_be_too_small_for_float16(source, run, tmp_path):
    def deaden(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][:40] *= torch.logspace(-30, -3, 40)[:, None]

    source = tiny.edited(source, tmp_path / "model", tensors=deaden)
    like = rewritten(exporting.float_gguf(source, tmp_path / "plain.gguf"), tmp_path / "float.gguf")
    run("quantize", source, tmp_path / "out.gguf", "--like", like, *FAST)
    assert not values_in(like)[UP][0].any() and exporting.largest_error(tmp_path / "out.gguf", like) < 0.12


def test_a_refusal_leaves_no_copy_of_the_experts(plain, run, tmp_path):
    run("quantize", exporting.source("mixtral"), tmp_path / "out.gguf", "--like", plain, status=1)
    assert not list(tmp_path.iterdir())


def test_moved_columns_are_calibrated_in_the_files_order(source, plain, run, tmp_path):
    order, name, inputs = torch.randperm(256), "blk.0.attn_output.weight", []
    like = rewritten(plain, tmp_path / "float.gguf", lambda values: values.update({name: values[name][:, order]}))
    model = tiny.load(folder=source)
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
        lambda _, x: inputs.append(x[0][0, :, order].detach())
    )
    model(
        **exporting.tokenizer("gpt-2")("The harbour was quiet when the first boats came in. " * 3, return_tensors="pt")
    )
    errors, wanted = {}, values_in(like)[name]
    for effort in ("fast", "balanced"):
        flags = ["--gguf-type", "q2_k", "--overrides", json.dumps({"re:.*[qkv]_proj": {"gguf_type": "Q8_0"}})]
        run("quantize", source, tmp_path / f"{effort}.gguf", "--like", like, "--effort", effort, *flags)
        errors[effort] = error(inputs[0] @ values_in(tmp_path / f"{effort}.gguf")[name].T, inputs[0] @ wanted.T)
    assert errors["balanced"] < 0.85 * errors["fast"]


def test_a_split_float32_template_gives_the_same_file(source, plain, run, tmp_path):
    rewritten(plain, tmp_path / "float.gguf", dtype=numpy.float32, split_max_tensors=8, small_first_shard=True)
    parts, out = sorted(tmp_path.iterdir()), tmp_path / "out.gguf"
    run("quantize", source, out, "--like", parts[1], *FAST)
    run("quantize", source, tmp_path / "whole.gguf", "--like", plain, *FAST)
    assert len(parts) == 4 and out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert "is an input" in run("quantize", source, parts[2], "--like", parts[0], "--overwrite", status=1).err
    parts[-1].unlink()
    assert f"no file {parts[-1]}" in run("quantize", source, tmp_path / "no.gguf", "--like", parts[0], status=1).err
    renamed = parts[0].rename(tmp_path / "first.gguf")
    assert "is one of 4 parts" in run("quantize", source, tmp_path / "no.gguf", "--like", renamed, status=1).err


DAMAGE = {
    "another model": lambda values: [tensor.normal_() for tensor in values.values()],
    "a tuned matrix": lambda values: values[DOWN].add_(torch.randn(256, 256), alpha=0.002),
    "tuned rows": lambda values: values[UP].mul_(1 + 0.05 * torch.randn(256, 1)),
    "a tuned norm": lambda values: values[NORM].add_(torch.randn(256), alpha=0.02),
    "a new token": lambda values: values["token_embd.weight"][9].normal_(),
    "blank rows": lambda values: values[UP][40:48].zero_(),
    "a blank norm": lambda values: values[NORM].zero_(),
    "NaN": lambda values: values[NORM][3].fill_(torch.nan),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_other_values_are_refused_before_the_work(damage, source, plain, run, tmp_path, monkeypatch):
    monkeypatch.setattr(QuantizationJob, "_quantize", None)
    like = rewritten(plain, tmp_path / "float.gguf", DAMAGE[damage])
    assert "is not this model's" in run("quantize", source, tmp_path / "out.gguf", "--like", like, status=1).err
    assert list(tmp_path.iterdir()) == [like]


def test_a_tuned_layer_that_would_be_copied_is_refused(source, plain, run, tmp_path):
    def change(values):
        values["blk.0.ffn_gate_inp.weight"] = values.pop(UP) + 0.002 * torch.randn(256, 256)

    like = rewritten(plain, tmp_path / "float.gguf", change)
    assert "ffn_gate_inp" in run("quantize", source, tmp_path / "out.gguf", "--like", like, *FAST, status=1).err


def test_a_file_may_be_larger_than_the_memory(plain, tmp_path):
    with shutil.copyfile(plain, tmp_path / "large.gguf").open("ab") as file:
        file.truncate(2 * psutil.virtual_memory().total + psutil.swap_memory().total)  # a hole, which takes no room
    assert len(GgufFile(file.name).tensors) == len(values_in(plain))


def test_a_damaged_header_gives_a_named_error(plain, tmp_path):
    draw, whole, path = random.Random(0), plain.read_bytes(), tmp_path / "float.gguf"
    header, refused = gguf.GGUFReader(plain).data_offset, 0
    for cut in (0, 3, 20, *(draw.randrange(header) for _ in range(20)), header, len(whole) - 40):
        path.write_bytes(whole[:cut])
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            GgufFile(path)
    for _ in range(200):
        place = draw.choice([draw.randrange(900), header - draw.randrange(900)])
        path.write_bytes(whole[:place] + bytes([draw.randrange(256)]) + whole[place + 1 :])
        try:
            GgufFile(path)
        except CheckpointError:
            refused += 1
    assert refused > 60  # the others change a name or a setting, and leave a sound file


def test_flags_and_files_that_do_not_suit(source, plain, run, tmp_path):
    def refusal(*flags, out=tmp_path / "no.gguf"):
        return run("quantize", source, out, *flags, status=1).err

    run("quantize", source, tmp_path / "rounded.gguf", *FAST)
    assert "is quantized already" in refusal("--like", tmp_path / "rounded.gguf")
    assert "truncated or damaged" in refusal("--like", source / "config.json")
    assert "keeps the template's" in refusal("--like", plain, "--fold-scales")
    assert "ends in .gguf" in refusal("--like", plain, out=tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["rounded.gguf"]


def test_a_quantized_source_and_layers_that_are_kept(source, run, tmp_path):
    model = exporting.saved(HqqExtConfig(8, effort="fast"), tmp_path / "saved", **WIDE)
    model.dequantize().save_pretrained(tmp_path / "float")
    exporting.tokenizer("gpt-2").save_pretrained(tmp_path / "float")
    like, out = exporting.float_gguf(tmp_path / "float", tmp_path / "float.gguf"), tmp_path / "out.gguf"
    run("quantize", tmp_path / "saved", out, "--like", like, "--skip", "down_proj", "--gguf-type", "q5_k")
    found, wanted = values_in(out), values_in(like)
    assert torch.equal(found[DOWN], wanted[DOWN]) and 0.02 < error(found[UP], wanted[UP]) < 0.1
    if llama_programs.PREFIX:
        assert exporting.distance(llama_programs.logits(out, exporting.IDS), model) < 0.15
