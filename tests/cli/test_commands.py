"""The commands, called in this process. test_processes.py has what needs a process of its own."""

import json
import sys
import weakref

import pytest
import torch
from safetensors.torch import save_file
from tqdm import tqdm

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig

OTHERS = tiny.DATA / "other_tools"
TEXT = " ".join(f"w{(7 * n * n + n) % 250 + 3}" for n in range(700))


@pytest.fixture
def source(tmp_path):
    return tiny.with_tokenizer("llama", tmp_path / "source")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "flags", "config"),
    [
        ("llama", "", HqqExtConfig()),
        (
            "gemma",
            "--nbits 3 --group-size 32 --zero-point Float --lm-head-bits 8",
            HqqExtConfig(3, 32, 1, "float", lm_head_bits=8),
        ),
        (
            "llava",
            '--skip o_proj,down_proj --overrides {"mlp":{"nbits":8}}',
            HqqExtConfig(modules_to_not_convert=["o_proj", "down_proj"], overrides={"mlp": {"nbits": 8}}),
        ),
        ("llama", "--target-bits 3.5 --calib-size 2 --seed 3", HqqExtConfig(target_bits=3.5, calib_size=2, seed=3)),
        ("mixtral", "--method awq --zero-point false --calib-size 2", AwqExtConfig(zero_point=False, calib_size=2)),
        ("llama", "--method w8a8 --weight-granularity tensor", W8A8ExtConfig(weight_granularity="tensor")),
        (
            "llama",
            "--method fp8 --activation-scheme static --kv-cache-quant-targets k_proj,v_proj --calib-size 2",
            Fp8ExtConfig("static", kv_cache_quant_targets=["k_proj", "v_proj"], calib_size=2),
        ),
    ],
)
def test_quantize_writes_what_from_pretrained_does(run, family, flags, config, tmp_path):
    source = tiny.with_tokenizer(family, tmp_path / "source")
    printed = run(
        "quantize", source, tmp_path / "out", "--max-shard-size", "30KB", "--dtype", "bfloat16", *flags.split()
    )
    tiny.load(config, family, source, dtype=torch.bfloat16).save_pretrained(tmp_path / "python")
    assert tiny.same_tensors(tiny.stored(tmp_path / "out"), tiny.stored(tmp_path / "python"))
    assert (tmp_path / "out/config.json").read_text() == (tmp_path / "python/config.json").read_text()
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert {"README.md", "LICENSE", "tokenizer.json", "chat_template.jinja", "generation_config.json"} <= names
    assert "bits a quantized weight" in printed.out and sorted(path.name for path in tmp_path.iterdir()) == [
        "out",
        "python",
        "source",
    ]
    assert "none in the headers" in run("inspect", tmp_path / "out").out


def test_text_and_chats_calibrate_through_the_models_tokenizer(run, source, tmp_path):
    lines = [{"text": "w5 w6 w7"}, {"messages": [{"role": "user", "content": "w4 w4"}]}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert (
        "Calibrated on 7 tokens."
        in run("quantize", source, tmp_path / "out", "--calibration-data", tmp_path / "data.jsonl").out
    )
    expected = tiny.load(HqqExtConfig(calibration_data=[[5, 6, 7], [9, 4, 4, 8]]), folder=source)
    assert torch.equal(tiny.output(tiny.load(folder=tmp_path / "out")), tiny.output(expected))


def test_only_a_model_is_replaced_and_only_when_asked(run, source, tmp_path):
    out, before = tmp_path / "out", tiny.stored(source)
    run("quantize", source, out)
    first = tiny.stored(out)
    assert "--overwrite" in run("quantize", source, out, "--nbits", 8, status=1).err
    run("quantize", source, out, "--overwrite", "--group-size", 48, status=1)
    assert tiny.same_tensors(tiny.stored(out), first)
    run("quantize", source, out, "--nbits", 8, "--overwrite")
    assert {scheme.bits for scheme in tiny.schemes(tiny.load(folder=out)).values()} == {8}
    (tmp_path / "link").symlink_to(source)
    for target in (source, tmp_path / "link", tmp_path):
        assert "never replaced" in run("quantize", source, target, "--overwrite", status=1).err
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.png").touch()
    assert "not a model folder" in run("quantize", source, tmp_path / "photos", "--overwrite", status=1).err
    assert tiny.same_tensors(tiny.stored(source), before) and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("flags", [[], ["--calibration-data", "self", "--calib-size", 2]])
def test_after_a_full_disk_it_resumes_unless_the_settings_changed(run, source, flags, tmp_path, monkeypatch):
    written, room = [], [1]

    def save(tensors, path):
        if len(written) >= room[0]:
            path.write_bytes(b"half a file")
            raise OSError(28, "No space left on device")
        written.append(path)
        save_file(tensors, path)

    def pieces_written(out, *more):
        written.clear()
        room[0] = 999
        run("quantize", source, tmp_path / out, *flags, *more)
        return len(written)

    monkeypatch.setattr("hf_quant_ext.utils.workspace.save_file", save)
    for out in ("resumed", "changed"):
        written.clear()
        assert "No space left" in run("quantize", source, tmp_path / out, *flags, status=1).err
        assert not (tmp_path / out).exists()
    whole = pieces_written("whole")
    assert pieces_written("resumed") == whole - 1 and pieces_written("changed", "--group-size", 32) == whole
    assert tiny.same_tensors(tiny.stored(tmp_path / "resumed"), tiny.stored(tmp_path / "whole"))


def test_serving_options(run, source, tmp_path, monkeypatch):
    (tmp_path / "serving.properties").write_text(
        "engine=Python\noption.quantize=awq\noption.max_num_tokens=9\noption.fp8_ignore=lm_head, down_proj\n"
    )
    awkward = {"DIR": "C:\\models\\", "NOTE": "café\noption.engine=other"}
    for name, value in {"QUANTIZE": "fp8", "CALIB_SIZE": "2", "HF_TOKEN": "abc", **awkward}.items():
        monkeypatch.setenv(f"OPTION_{name}", value)
    run("quantize", source, tmp_path / "out", "--options", tmp_path / "serving.properties")
    assert (tmp_path / "out/serving.properties").read_text().splitlines() == [
        "engine=Python",
        "option.max_num_tokens=9",
        r"option.dir=C\:\\models\\",
        r"option.note=caf\u00e9\noption.engine\=other",
        "option.quantize=compressed-tensors",
    ]
    schemes = tiny.schemes(tiny.load(folder=tmp_path / "out"))
    assert len(schemes) == 12 and set(map(str, schemes.values())) == {"fp8, per tensor, static activations"}


@pytest.mark.parametrize(
    ("arguments", "said", "status"),
    [
        ("quantize {source} {out} --nbits 7", "nbits must be one of", 1),
        ("quantize {source} {out} --nbits 5.5", "--nbits", 2),
        ("quantize {source} {out} --nbit 4", "--nbit", 2),
        ("quantize {source} {out} --method gptq", "hqq, awq, w8a8, fp8", 1),
        ("quantize {source} {out} --method fp8 --group-size 32", "--group-size does not go with --method fp8", 1),
        ("quantize {source} {out} --overrides nope", "not valid JSON", 1),
        ("quantize {source} {out} --calibration-data {out}.txt", "does not exist", 1),
        ("quantize {source} {out} --max-shard-size big", "--max-shard-size must be a size such as 2GB, not 'big'", 1),
        ("quantize {source} {out} --device abacus", "--device abacus", 1),
        ("quantize {source}/config.json {out}", "is a file", 1),
        ("quantize {source}/no/such {out}", "neither a folder nor", 1),
        ("quantize {others}/autoawq {out} --nbits 8", "the source has 4", 1),
        ("convert {others}/hqq-v4 {out}", "cannot hold", 1),
        ("generate {others}/autoawq hello", "has no tokenizer", 1),
        ("eval {source} --against {source} --plot {out}.doc", "--plot", 1),
        ("inspect {out}", "not a folder", 1),
        ("eval {source}", "Give that model with --against", 1),
    ],
)
def test_a_mistake_gives_one_line(run, source, arguments, said, status, tmp_path):
    printed = run(*arguments.format(source=source, out=tmp_path / "out", others=OTHERS).split(), status=status)
    assert printed.err.startswith("error: ") and printed.err.count("\n") == 1 and said in printed.err
    assert "TRACEBACK" not in printed.err and [path.name for path in tmp_path.iterdir()] == ["source"]


def test_eval_agrees_with_the_models_own_loss_and_torchs_kl(run, source, tmp_path):
    out, text = tmp_path / "out", tmp_path / "text.txt"
    text.write_text(TEXT)
    run("quantize", source, out, "--overrides", '{"layers.1.mlp.down_proj": {"nbits": 2}}', "--calibration-data", text)
    flags = ["--text", text, "--tokens", 256, "--json", "--card", "--plot", tmp_path / "errors.png"]
    figures = json.loads(run("eval", out, "--against", source, *flags).out)
    ids = torch.tensor([int(word[1:]) for word in TEXT.split()[:256]]).view(2, 128)
    ours, base = (tiny.load(folder=folder)(ids, labels=ids) for folder in (out, source))
    logs = [x.logits.flatten(0, 1).double().log_softmax(-1) for x in (ours, base)]  # float32 loses so small a KL
    divergence = torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True)
    assert (figures["perplexity"], figures["base_perplexity"]) == pytest.approx(
        (ours.loss.exp().item(), base.loss.exp().item()), rel=1e-4
    )
    assert figures["kl"] == pytest.approx(divergence.item(), rel=0.01)
    assert figures["top_token_agreement"] == pytest.approx(
        (ours.logits.argmax(-1) == base.logits.argmax(-1)).float().mean().item(), abs=0.01
    )
    errors = figures["layer_errors"]
    assert len(errors) == 14 and max(errors, key=errors.get) == "model.layers.1.mlp.down_proj"
    assert figures["bytes"] < figures["base_bytes"] and (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    tiny.load(folder=out).save_pretrained(tmp_path / "again")
    for folder in (out, tmp_path / "again"):
        assert f"| {figures['kl']:.3g} |" in (folder / "README.md").read_text()
    assert "text that the base model wrote" in run("eval", out, "--against", source, "--tokens", 64).out


def test_inspect(run, tmp_path):
    def facts(folder, status=0):
        return json.loads(run("inspect", folder, "--json", status=status).out)

    found = facts(OTHERS / "autoawq")
    assert found["bits_per_quantized_weight"] == 4 + 20 / 64 and found["skipped"] == {"output head": ["lm_head"]}
    assert found["vllm"]["opens"] and not facts(OTHERS / "hqq-v4")["transformers"]["opens"]
    with pytest.warns(UserWarning, match="vLLM will not serve it"):
        tiny.load(HqqExtConfig(modules_to_not_convert=["k_proj"])).save_pretrained(tmp_path / "split")
    found = facts(tmp_path / "split")
    assert not found["vllm"]["opens"] and "k_proj" in found["vllm"]["note"] and found["transformers"]["opens"]
    for key in ("model.layers.0.mlp.up_proj.qzeros", "model.norm.weight"):
        broken = tiny.edited(OTHERS / "autoawq", tmp_path / key, tensors=lambda tensors, key=key: tensors.pop(key))
        assert key in facts(broken, status=1)["damage"][0]
    assert facts(tiny.source())["format"] == "not quantized"


def test_generate_streams_the_greedy_answer_to_the_chat(run, source, tmp_path):
    run("quantize", source, tmp_path / "out")
    expected = tiny.load(folder=tmp_path / "out").generate(torch.tensor([[9, 20, 21, 8]]), max_new_tokens=6)[0, 4:]
    assert run("generate", tmp_path / "out", "w20 w21", "--max-new-tokens", 6).out.split() == [
        f"w{n}" for n in expected.tolist()
    ]


@pytest.mark.gpu
def test_tune(run, source, tmp_path, monkeypatch):
    plans = pytest.importorskip("hf_quant_kernels.triton.plans")
    monkeypatch.setattr(plans, "BUCKETS", (1,))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "is not quantized" in run("tune", source, status=1).err
    run("quantize", source, tmp_path / "out", "--dtype", "float16")
    first, second = (run("tune", tmp_path / "out").out for _ in range(2))
    assert first.count("times the default") == second.count("saved earlier") == 4
    [path] = (tmp_path / "cache").glob("*/*.json")
    assert str(path) in first and "64x128, 4-bit, group 64, int zeros, float16, 1 rows" in json.loads(path.read_text())
    sys.modules["hf_quant_kernels.triton.matmul"].forget()


@pytest.mark.parametrize("flags", ["--effort fast", "--lm-head-bits 8", "--method w8a8 --weight-granularity tensor"])
def test_one_progress_bar_is_open_at_a_time(flags, run, tmp_path, monkeypatch):
    from transformers.utils import logging

    source, counts = tiny.reading_bytes("llama", tmp_path / "source"), []

    class Bar(tqdm):
        def __init__(self, *args, **options):
            super().__init__(*args, **options | {"disable": False})
            counts.append(len(self._instances))

    monkeypatch.setattr(logging, "_tqdm_active", True)
    monkeypatch.setattr(logging.tqdm_lib, "tqdm", Bar)
    monkeypatch.setattr(Bar, "_instances", weakref.WeakSet())
    run("quantize", source, tmp_path / "out", *flags.split())
    assert set(counts) == {1}
