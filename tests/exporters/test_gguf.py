"""GGUF files, in real llama.cpp where LLAMA_CPP names it, and in transformers' reader."""

import copy
import json

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import AddedToken, Regex, normalizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import exporting
import llama_programs
import tiny
from exporting import IDS, distance
from hf_quant_ext import CheckpointError, Fp4ExtConfig, Fp8ExtConfig, HqqExtConfig, convert
from hf_quant_ext.config.gguf.mixtures import GGUF_TYPES
from hf_quant_ext.exporters.base import named_weights
from hf_quant_ext.quantization.job import QuantizationJob
from hf_quant_kernels import dequantize

in_llama_cpp = pytest.mark.skipif(llama_programs.PREFIX is None, reason="LLAMA_CPP names no installation")
WIDE = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1, "initializer_range": 0.06}


@pytest.fixture
def usual_types(monkeypatch):
    """Calibration runs, but no measurement moves a tensor to another type."""
    monkeypatch.setattr(QuantizationJob, "_spend", lambda *_: None)


def fast(*arguments, **options):
    return HqqExtConfig(*arguments, effort="fast", **options)


def exported(folder, config=None, family="llama", kind="gpt-2", requantize=False, **changes):
    model = exporting.saved(config or fast(), folder / "saved", family, kind, **changes)
    return model, convert(folder / "saved", folder / "out.gguf", "gguf", requantize=requantize)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def in_transformers(path):
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


def assert_same_weights(read, model):
    expected = {
        key: x.float() if torch.is_tensor(x) else dequantize(x, torch.float32) for key, x in named_weights(model)
    }
    torch.testing.assert_close(read.state_dict(), expected, rtol=0, atol=1e-6)


@in_llama_cpp
@pytest.mark.parametrize("family", exporting.SETTINGS)
def test_llama_cpp_gives_our_logits(family, tmp_path):
    model, result = exported(tmp_path, family=family)
    assert (
        distance(llama_programs.logits(result.folder, IDS), model) < llama_programs.ROUNDING
        and result.added_error < 1e-3
    )


@in_llama_cpp
@pytest.mark.parametrize("family", ["mistral", "mixtral", "qwen3", "qwen3_moe"])
def test_nvfp4_keeps_its_codes(family, tmp_path):
    model, result = exported(tmp_path, Fp4ExtConfig(effort="fast"), family)
    assert not result.changed_layers and types_in(result.folder)["blk.1.attn_output.weight"] == "NVFP4"
    assert distance(llama_programs.logits(result.folder, IDS), model) < llama_programs.ROUNDING


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_nvfp4_is_refused_where_llama_cpp_would_scale_a_bias_or_nothing(family, tmp_path):
    with pytest.raises(CheckpointError, match=r"No GGUF type holds .*nvfp4"):
        exported(tmp_path, Fp4ExtConfig(effort="fast"), family)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


SHORT = {"original_max_position_embeddings": 32}
LONG_ROPE = rope(
    "longrope", short_factor=[1.0] * 6, long_factor=[1.0, 2, 3, 4, 5, 6], partial_rotary_factor=0.75, **SHORT
)
LOCAL = {
    "full_attention": rope("linear", factor=8.0)["rope_parameters"],
    "sliding_attention": rope("default")["rope_parameters"],
}


@in_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
        ("llama", rope("linear", factor=4.0)),
        ("qwen2", rope("yarn", factor=16.0, **SHORT)),
        ("qwen3", rope("yarn", factor=16.0, attention_factor=0.8, **SHORT)),
        ("phi3", LONG_ROPE | SHORT),
        ("gemma3_text", {"rope_parameters": LOCAL}),
    ],
)
def test_rope_scaling_is_carried(family, changes, tmp_path):
    model, result = exported(tmp_path, family=family, **changes)
    assert distance(llama_programs.logits(result.folder, IDS), model) < llama_programs.ROUNDING


@in_llama_cpp
@pytest.mark.parametrize("kind", exporting.TOKENIZERS)
def test_llama_cpp_tokenizes_alike(kind, tmp_path):
    path = exported(tmp_path, kind=kind)[1].folder
    expected = AutoTokenizer.from_pretrained(tmp_path / "saved")(exporting.TEXTS).input_ids
    assert llama_programs.tokens(path, exporting.TEXTS) == expected
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.chat_template"].contents() == exporting.CHAT
    assert fields["tokenizer.ggml.pre"].contents() == ("default" if kind in ("sentencepiece", "gemma") else kind)


@in_llama_cpp
@pytest.mark.parametrize("family", ["mistral", "llama"])
def test_a_sentencepiece_file_alone_tokenizes_alike(family, tmp_path):
    exporting.saved(fast(), tmp_path / "saved", family)
    exporting.with_only_sentencepiece(tmp_path / "saved")
    path = convert(tmp_path / "saved", tmp_path / "out.gguf", "gguf").folder
    expected = AutoTokenizer.from_pretrained(tmp_path / "saved")(exporting.TEXTS).input_ids
    assert llama_programs.tokens(path, exporting.TEXTS) == expected


@pytest.mark.parametrize("step", [normalizers.Replace(" ", "_"), normalizers.Replace(Regex(" {2,}"), " ")], ids=str)
def test_another_way_with_spaces_is_refused(step, tmp_path):
    exporting.saved(fast(), tmp_path / "saved", kind="gemma")
    tokenizer = copy.deepcopy(exporting.tokenizer("gemma"))
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([step, tokenizer.backend_tokenizer.normalizer])
    tokenizer.save_pretrained(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="it has the step Replace"):
        convert(tmp_path / "saved", tmp_path / "out.gguf", "gguf")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_transformers_reads_the_same_weights(family, tmp_path):
    changes = {"attention_bias": False, "mlp_bias": False} if family == "llama" else {}
    model, result = exported(tmp_path, fast(zero_point="none", lm_head_bits=8), family, dtype="bfloat16", **changes)
    assert_same_weights(in_transformers(result.folder), model)
    assert ("output.weight" in types_in(result.folder)) == (family == "llama")


@pytest.mark.parametrize("name", [name for name in GGUF_TYPES if name != "q2_k"])  # which is a mixture
def test_the_command_writes_what_it_solved(name, usual_types, run, tmp_path, monkeypatch):
    models, finish = [], QuantizationJob.finish
    monkeypatch.setattr(QuantizationJob, "finish", lambda job: models.append(job.model) or finish(job))
    source, out = exporting.source(**WIDE, attention_bias=False, mlp_bias=False), tmp_path / "out.gguf"
    effort = ["--effort", "fast"] if name == "q8_0" else []
    printed = run("quantize", source, out, "--gguf-type", name, "--dtype", "bfloat16", *effort)
    narrow = {"q4_0": "Q4_0", "q5_k": "Q5_0", "q6_k": "Q8_0", "q8_0": "Q8_0"}.get(name, "IQ4_NL")
    found = types_in(out)
    assert found["blk.0.attn_q.weight"] == found["token_embd.weight"] == name.upper() and "warning" not in printed.err
    assert found["blk.0.attn_v.weight"] == ("Q5_K" if name == "q4_k" else name.upper())
    assert found["blk.0.ffn_down.weight"] == narrow and narrow in printed.out
    assert ("--calibration-data builtin" in printed.out) == (name != "q8_0")
    assert found["output.weight"] == ("Q8_0" if name == "q8_0" else "Q6_K") and list(tmp_path.iterdir()) == [out]
    read = in_transformers(out)
    assert_same_weights(read, models[0])
    assert distance(read(IDS).logits.detach(), tiny.load(None, folder=source)) < 1.5 * 2 ** (
        2 - GGUF_TYPES[name].scheme.bits
    )
    if llama_programs.PREFIX:
        assert distance(llama_programs.logits(out, IDS), read) < llama_programs.ROUNDING


@in_llama_cpp
def test_the_command_takes_experts_and_other_types_for_some_layers(usual_types, run, tmp_path):
    source, out = exporting.source("granitemoe", **WIDE, tie_word_embeddings=True), tmp_path / "out.gguf"
    run("quantize", source, out, "--gguf-type", "q5_k", "--overrides", '{"v_proj": {"gguf_type": "q8_0"}}')
    found = types_in(out)
    assert [found[f"blk.0.{x}.weight"] for x in ("ffn_up_exps", "ffn_down_exps", "attn_v")] == ["Q5_K", "Q5_0", "Q8_0"]
    assert found["token_embd.weight"] == "Q6_K" and "output.weight" not in found
    assert distance(llama_programs.logits(out, IDS), tiny.load(None, folder=source)) < 0.1


def test_an_override_keeps_the_values_at_q4_k(run, tmp_path):
    out, overrides = tmp_path / "out.gguf", '{"v_proj": {"gguf_type": "q4_k"}}'
    run("quantize", exporting.source(**WIDE), out, "--effort", "fast", "--overrides", overrides)
    assert types_in(out)["blk.0.attn_v.weight"] == "Q4_K"


def test_the_advice_can_be_followed(run, tmp_path):
    command = ["quantize", exporting.source(), tmp_path / "out.gguf", "--effort", "fast", "--overwrite"]
    advice = run(*command).out.splitlines()[-1].partition("#")[0].split()
    printed = run(*command, *advice).out
    assert "Calibrated on" in printed and "What would improve it" not in printed


def test_what_no_type_holds_is_rounded_only_when_asked(tmp_path):
    with pytest.raises(CheckpointError, match=r"No GGUF type holds .*q_proj.*fp8"):
        exported(tmp_path, Fp8ExtConfig())
    assert not (tmp_path / "out.gguf").exists()
    result = exported(tmp_path, Fp8ExtConfig(), requantize=True)[1]
    assert 0.002 < result.added_error < 0.008 and len(result.changed_layers) == 14
    assert types_in(result.folder)["blk.1.ffn_up.weight"] == "Q8_0"


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("olmo2", {}, "no GGUF for olmo2 models"),
        ("llama", {"hidden_act": "relu"}, "as if hidden_act were 'silu'"),
        ("llama", rope("dynamic", factor=2.0), "no rope_type 'dynamic'"),
        ("qwen3", {"attention_bias": True}, r"no place for layers.0.self_attn.q_proj.bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma2", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar were 16"),
        ("gemma2", {"tie_word_embeddings": False}, "head tied"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"] * 3}, "layer_types"),
        ("llama", {"vocab_size": 300}, "the model only 300"),
    ],
)
def test_what_llama_cpp_would_misread_is_refused_before_the_work(family, changes, cause, run, tmp_path, monkeypatch):
    monkeypatch.setattr(QuantizationJob, "__init__", None)
    refusal = run("quantize", exporting.source(family, **changes), tmp_path / "out.gguf", status=1).err
    assert cause in refusal and "convert_hf_to_gguf.py" in refusal and "--like float.gguf" in refusal
    assert not list(tmp_path.iterdir())


def test_an_unknown_tokenizer_is_refused_by_name(run, tmp_path):
    out, source = tmp_path / "out.gguf", exporting.source(kind="dbrx")
    assert "has no tokenizer" in run("quantize", tiny.source(), out, status=1).err
    assert (
        "its model is WordLevel" in run("quantize", tiny.with_tokenizer("llama", tmp_path / "words"), out, status=1).err
    )
    spec = json.loads((source / "tokenizer.json").read_text())
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = "[a-m]+"
    (source / "tokenizer.json").write_text(json.dumps(spec))
    assert "splits text by [a-m]+" in run("quantize", source, out, status=1).err


def test_flags_and_old_files(run, tmp_path, monkeypatch):
    source, out = exporting.source(), tmp_path / "out.gguf"
    assert "--nbits does not go with a .gguf" in run("quantize", source, out, "--nbits", 3, status=1).err
    assert "ends in .gguf" in run("quantize", source, tmp_path / "out", "--gguf-type", "q4_0", status=1).err
    assert "must end in .gguf" in run("convert", source, tmp_path / "out", "--to", "gguf", status=1).err
    assert "The quantize command writes" in run("convert", source, out, status=1).err
    out.write_bytes(b"old")
    assert "--overwrite replaces it" in run("quantize", source, out, status=1).err
    with monkeypatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "write_tensor_data", lambda *_: open(tmp_path / "no/disk"))  # noqa: SIM115
        run("quantize", source, out, "--overwrite", "--effort", "fast", status=1)
    assert out.read_bytes() == b"old"
    assert "Resuming" in run("quantize", source, out, "--overwrite", "--effort", "fast").err
    assert len(types_in(out)) == 35 and list(tmp_path.iterdir()) == [out]


@in_llama_cpp
def test_a_model_that_sees_gives_its_language_model(run, tmp_path):
    text = tiny.TEXT | exporting.SETTINGS["gemma3_text"] | {"head_dim": 16, "vocab_size": exporting.VOCABULARY}
    source = tiny.made("gemma3", {"text_config": text | {"initializer_range": 0.12}})
    exporting.tokenizer("gemma").save_pretrained(source)
    printed = run("quantize", source, tmp_path / "out.gguf", "--gguf-type", "q8_0", "--effort", "fast")
    assert "cannot read pictures" in printed.err
    assert (
        distance(llama_programs.logits(tmp_path / "out.gguf", IDS), tiny.load(None, "gemma3", source))
        < 2 * llama_programs.ROUNDING
    )


def test_an_adapter_is_merged_on_the_way_at_the_best_effort(run, tmp_path):
    base = tiny.load(None, folder=exporting.source(**WIDE, attention_bias=False, mlp_bias=False))
    before = base(IDS).logits.detach()
    tuned = get_peft_model(base, LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    (tmp_path / "data.txt").write_text(" ".join(exporting.TEXTS) * 4, "utf-8")
    flags = ["--gguf-type", "q5_k", "--effort", "best", "--calibration-data", tmp_path / "data.txt"]
    run("quantize", tmp_path / "adapter", tmp_path / "out.gguf", *flags)
    assert distance(in_transformers(tmp_path / "out.gguf")(IDS).logits.detach(), tuned) < 0.5 * distance(before, tuned)


def with_tokenizer_changed(change, tmp_path):
    exporting.saved(fast(), tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    change(tokenizer)
    tokenizer.save_pretrained(tmp_path / "saved")
    return tokenizer


def field(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


@in_llama_cpp
def test_an_embedding_models_end_token_and_pooling_are_written(tmp_path):
    def append_another_token(tokenizer):
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "$A <start>", special_tokens=[("<start>", 1)]
        )

    tokenizer = with_tokenizer_changed(append_another_token, tmp_path)
    (tmp_path / "saved/1_Pooling").mkdir()
    (tmp_path / "saved/1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    (tmp_path / "saved/modules.json").write_text(
        '[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]'
    )
    path = convert(tmp_path / "saved", tmp_path / "out.gguf", "gguf").folder
    assert llama_programs.tokens(path, exporting.TEXTS) == tokenizer(exporting.TEXTS).input_ids
    assert field(path, "llama.pooling_type") == gguf.PoolingType.LAST


@pytest.mark.parametrize("setting", ["lstrip", "rstrip", "single_word"])
def test_a_token_that_llama_cpp_would_find_otherwise_is_refused(setting, tmp_path):
    with_tokenizer_changed(lambda tokenizer: tokenizer.add_tokens([AddedToken("<new>", **{setting: True})]), tmp_path)
    with pytest.raises(CheckpointError, match=f"'<new>' has {setting}"):
        convert(tmp_path / "saved", tmp_path / "out.gguf", "gguf")


def test_a_fourth_end_token_needs_a_text_that_llama_cpp_knows(tmp_path):
    known = with_tokenizer_changed(lambda tokenizer: tokenizer.add_tokens(["<|im_end|>"]), tmp_path).vocab["<|im_end|>"]
    GenerationConfig(eos_token_id=[2, known, 10, 11]).save_pretrained(tmp_path / "saved")
    path = convert(tmp_path / "saved", tmp_path / "out.gguf", "gguf").folder
    assert [field(path, f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")] == [2, 10, 11]
    GenerationConfig(eos_token_id=[2, 9, 10, 11]).save_pretrained(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="three tokens that end a text"):
        convert(tmp_path / "saved", tmp_path / "other.gguf", "gguf")


@in_llama_cpp
def test_an_adapter_that_adds_tokens_gives_a_file_that_loads(run, tmp_path):
    base, tokenizer = tiny.load(folder=exporting.source()), copy.deepcopy(exporting.tokenizer("gpt-2"))
    tokenizer.add_tokens([f"<new{number}>" for number in range(exporting.VOCABULARY + 2 - len(tokenizer))])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = get_peft_model(base, LoraConfig(init_lora_weights=False, modules_to_save=["embed_tokens", "lm_head"]))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "lesson")
    run("quantize", tmp_path / "lesson", tmp_path / "out.gguf", "--gguf-type", "q8_0", "--effort", "fast")
    assert distance(llama_programs.logits(tmp_path / "out.gguf", IDS), model) < 0.1


def test_a_conversion_that_grows_says_so(tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 1024}
    with pytest.warns(UserWarning, match="2 bits"):
        assert "--gguf-type" in str(exported(tmp_path / "two", fast(2), **wide)[1])
    assert "grown" not in str(exported(tmp_path / "four", fast(4, 32), **wide)[1])


def test_a_full_disk_is_named(run, tmp_path, monkeypatch):
    def write_a_part(*_):
        raise OSError("131072 requested and 43552 written")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", write_a_part)
    assert "No space left" in run("quantize", exporting.source(), tmp_path / "a.gguf", "--effort", "fast", status=1).err
