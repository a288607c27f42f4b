"""A few small trained models, where wrong weights show as wrong words."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import exporting
import llama_programs
import tiny
from hf_quant_ext import HqqExtConfig, quantize
from hf_quant_ext.data import builtin

pytestmark = pytest.mark.hub
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()


def test_smollm2_is_small_and_loses_half_of_what_the_hqq_library_does(tmp_path):
    tiny.needs("hqq")
    from hqq.core.quantize import Quantizer

    AutoModelForCausalLM.from_pretrained(SMALL, quantization_config=HqqExtConfig()).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 120e6
    ours, other = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (tmp_path, SMALL))
    ids = AutoTokenizer.from_pretrained(SMALL)(" ".join(TEXT.split()), return_tensors="pt").input_ids
    ids = ids[0, : 3 * 512].view(3, 512)
    with torch.no_grad():
        expected = other(ids).logits.log_softmax(-1)
        for name in tiny.schemes(ours):
            weight = other.get_submodule(name).weight
            codes, meta = Quantizer.quantize(
                weight, 4, group_size=64, axis=1, round_zero=True, bitpack=False, device="cpu"
            )
            weight.copy_(((codes - meta["zero"]) * meta["scale"]).view_as(weight))
        divergences = [(expected.exp() * (expected - m(ids).logits.log_softmax(-1))).sum() for m in (ours, other)]
    assert divergences[0] < 0.5 * divergences[1]


@pytest.mark.skipif(llama_programs.PREFIX is None, reason="LLAMA_CPP names no installation")
def test_smollm2_chats_in_llama_cpp(run, tmp_path):
    path, tokenizer = tmp_path / "smol.gguf", AutoTokenizer.from_pretrained(SMALL)
    run("quantize", SMALL, path, "--gguf-type", "q8_0", "--effort", "fast")
    texts = [*exporting.TEXTS, TEXT]
    assert llama_programs.tokens(path, texts) == tokenizer(texts).input_ids
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, :64]
    plain = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    assert exporting.distance(llama_programs.logits(path, ids), plain, ids) < 0.08
    options = ["--jinja", "--single-turn", "--temp", 0, "-t", 1, "-n", 12]
    assert "is Paris" in llama_programs.run(
        "llama-completion", "-m", path, *options, "-p", "What is the capital of France?"
    )
    tiny.needs("llama_cpp")
    answer = run("generate", path, "What is the capital of France?", "--max-new-tokens", 12).out
    assert answer.startswith("The capital of France is Paris")


def test_smolvlm_describes_a_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["describe_image.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/describe_image.py"))
    said = capsys.readouterr().out.lower()  # its wording depends on the processor's rounding
    assert "red" in said and ("circle" in said or "circular" in said)


def test_flan_t5_translates():
    name = "google/flan-t5-small"
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(name, quantization_config=HqqExtConfig(lm_head_bits=8)),
        AutoTokenizer.from_pretrained(name),
    )
    answer = model.generate(
        **tokenizer("translate English to German: The house is big.", return_tensors="pt"), max_new_tokens=12
    )
    assert "Haus" in tokenizer.decode(answer[0])


def test_the_built_in_text_has_8000_to_16000_tokens():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMALL))
    assert 8000 <= len(builtin.BuiltinText(model, AutoTokenizer.from_pretrained(SMALL)).ids) <= 16_000


def test_minilm_quantizes_inside_sentence_transformers_and_opens_there_again(tmp_path):
    from sentence_transformers import SentenceTransformer

    sentences, model = TEXT.split(".")[:16], SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = model.encode(sentences)
    assert quantize(model, HqqExtConfig(embedding_bits=8)) is model
    model.save(str(tmp_path))
    assert (tmp_path / "model.safetensors").stat().st_size < 91e6 / 4
    found = SentenceTransformer(str(tmp_path), device="cpu").encode(sentences)
    assert (found * expected).sum(1).mean() > 0.97
