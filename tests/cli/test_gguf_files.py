"""`inspect`, `eval` and `generate` on a GGUF file."""

import json
import struct

import gguf
import pytest
import torch
from transformers import GenerationConfig

import exporting
import llama_programs
import tiny

in_llama_cpp = pytest.mark.skipif(llama_programs.PREFIX is None, reason="LLAMA_CPP names no installation")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.06}


def with_only_words(tensors):
    """Any other token may be half of a character."""
    words = exporting.tokenizer("gpt-2").batch_decode([[number] for number in range(exporting.VOCABULARY)])
    tensors["lm_head.weight"] *= torch.tensor([word.isascii() and word.isalpha() for word in words])[:, None]


@pytest.fixture
def files(run, tmp_path):
    source = tiny.edited(exporting.source(**WIDE), tmp_path / "source", tensors=with_only_words)
    (source / "chat_template.jinja").write_text(exporting.CHAT + "answer:")
    out = tmp_path / "out.gguf"
    GenerationConfig(do_sample=True, temperature=0.6, top_k=20, eos_token_id=2).save_pretrained(source)
    run("quantize", source, out, "--gguf-type", "Q3_K_M", "--effort", "fast")
    return source, out


def test_inspect(files, run):
    path = files[1]
    facts, reader = json.loads(run("inspect", path, "--json").out), gguf.GGUFReader(path)
    types = {f"{name}.weight": kind for kind, names in facts["schemes"].items() for name in names}
    assert types == {tensor.name: tensor.tensor_type.name for tensor in reader.tensors if len(tensor.shape) > 1}
    assert (facts["file_type"], facts["bytes"], facts["context"]) == ("Q3_K_M", path.stat().st_size, 512)
    assert facts["sampling"] == {"temp": pytest.approx(0.6), "top_k": 20} and "temp=0.6" in run("inspect", path).out
    kind = reader.tensors[0].field.parts[4]
    whole, place = path.read_bytes(), kind.ctypes.data - reader.data.ctypes.data
    (newer := path.with_name("newer.GGUF")).write_bytes(whole[:place] + struct.pack("<I", 900) + whole[place + 4 :])
    assert "type 900" in run("inspect", newer).out
    newer.write_bytes(whole[:-100])
    assert "ends before" in " ".join(run("inspect", newer, status=1).out.split())
    assert "There is no file" in run("inspect", path.with_name("absent.gguf"), status=1).err


@in_llama_cpp
@pytest.mark.parametrize("against_gguf", [False, True])
def test_eval_gives_llama_cpps_figures(against_gguf, files, run, tmp_path):
    tiny.needs("llama_cpp")
    (source, path), text = files, " ".join(exporting.TEXTS[:3])
    (tmp_path / "text.txt").write_text(text, "utf-8")
    base = exporting.float_gguf(source, tmp_path / "float.gguf") if against_gguf else source
    figures = json.loads(run("eval", path, "--against", base, "--data", tmp_path / "text.txt", "--json").out)
    ids = exporting.tokenizer("gpt-2")(text, return_tensors="pt").input_ids
    logs = [x[0].log_softmax(-1) for x in (llama_programs.logits(path, ids), tiny.load(folder=source)(ids).logits)]
    divergence = torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True).item()
    assert figures["kl"] == pytest.approx(divergence, rel=0.05) and figures["tokens"] == ids.numel()
    assert "with --against" in run("eval", path, status=1).err


@in_llama_cpp
@pytest.mark.parametrize("raw", [False, True])
def test_generate_gives_llama_cpps_likeliest_tokens(raw, files, run):
    tiny.needs("llama_cpp")
    path, tokenizer = files[1], exporting.tokenizer("gpt-2")
    ids = tokenizer("Hello" if raw else "user: Hello<end>answer:", return_tensors="pt").input_ids
    for _ in range(6):
        ids = torch.cat([ids, llama_programs.logits(path, ids)[:, -1:].argmax(-1)], 1)
    answer = run("generate", path, "Hello", "--max-new-tokens", 6, *["--raw"] * raw).out
    assert answer == f"{tokenizer.decode(ids[0, -6:])}\n"
    assert "fills this model's context" in run("generate", path, "z q " * 400, status=1).err
