"""An output folder gets what a loader reads and the licence, and nothing that may be private."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import tiny
from hf_quant_ext import HqqExtConfig, convert

FAST = ("--effort", "fast")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def merge_into(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_only_what_a_loader_reads_is_carried_and_the_rest_is_named(run, tmp_path):
    source = tiny.with_tokenizer("llama", tmp_path / "source")
    usual = {*tiny.contents(source), "README.md"}
    modules = [{"path": path, "type": "sentence_transformers.models.Dense"} for path in ("", "2_Dense")]
    wanted = {"modules.json": modules, "2_Dense/config.json": {}, "2_Dense/model.safetensors": "dense"}
    wanted |= dict.fromkeys(["spk_dict.pt", "NOTICE.txt", "USE_POLICY.md", "qformer_tokenizer/vocab.txt"], "public")
    private = ["patients.txt", "prod.env", "train.py", "license_plates.csv", "serving.properties", "optimizer.pt"]
    copies = ["pytorch_model.bin", "onnx/model.onnx", "checkpoint-5/trainer_state.json", ".env", "2_Dense/rows.jsonl"]
    write(source, wanted | dict.fromkeys([*private, *copies], "private"))
    write(tmp_path, {"corpus/vocab.txt": "private"})
    (source / "texts").symlink_to(tmp_path / "corpus")
    shutil.copytree(tiny.source(), source / "best")
    said = run("quantize", source, source / "out", *FAST).out
    assert all(name in said for name in [*private, "texts/", "best/", "onnx/"])
    write(source / "out", {"notes.txt": "private"})
    assert "notes.txt" in str(convert(source / "out", tmp_path / "converted", "awq"))
    (source / "out/notes.txt").unlink()
    for out in (source / "out", tmp_path / "converted"):
        assert tiny.contents(out).keys() == {*usual, *wanted}
        assert all((out / name).read_bytes() == (source / name).read_bytes() for name in wanted)


def test_calibration_data_stays_behind_whatever_its_name(run, tmp_path):
    source = tiny.with_tokenizer("llama", tmp_path / "source")
    write(source, {"notice.txt": "w5 w6 w7 " * 300})
    run("quantize", source, tmp_path / "out", "--calibration-data", source / "notice.txt", *FAST)
    assert "LICENSE" in tiny.contents(tmp_path / "out") and "notice.txt" not in tiny.contents(tmp_path / "out")


def test_a_models_own_code_is_carried_with_what_it_imports_and_opens(run, tmp_path):
    source = tiny.with_tokenizer("llama", tmp_path / "source")
    merge_into(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["org/name--spelling.Speller", None]})
    wanted = {"spelling.py": "from .rules import RULES\n", "rules.py": "RULES = 'letters.tsv'\n", "letters.tsv": "a"}
    write(source, wanted | {"train.py": "DATA = 'patients.txt'\n", "patients.txt": "private"})
    run("quantize", source, tmp_path / "out", *FAST)
    assert {name for name in tiny.contents(tmp_path / "out") if name.endswith((".py", ".tsv", ".txt"))} == set(wanted)


def test_every_file_that_a_tokenizer_of_transformers_reads_is_carried(run, tmp_path):
    sources = [path.read_text() for path in Path(transformers.__file__).parent.rglob("tokenization_*.py")]
    tables = [table for text in sources for table in re.findall(r"^VOCAB_FILES_NAMES = \{(.*?)\}", text, re.M | re.S)]
    names = {name for table in tables for name in re.findall(r': "([\w.-]+)"', table)}
    source = tiny.edited(tiny.source(), tmp_path / "source")
    write(source, dict.fromkeys(names, "{}"))
    run("quantize", source, tmp_path / "out", *FAST)
    assert len(names) > 20 and names <= tiny.contents(tmp_path / "out").keys()


def test_a_token_and_paths_that_a_tokenizer_saved_are_taken_out(run, tmp_path):
    source = tiny.with_tokenizer("llama", tmp_path / "source")
    merge_into(source / "tokenizer_config.json", token="hf_private", name_or_path="/home/private/model")
    run("quantize", source, tmp_path / "out", *FAST)
    assert not any(b"private" in content for content in tiny.contents(tmp_path / "out").values())
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("w5 w6").input_ids == [5, 6]


def test_a_module_outside_the_folder_is_refused(run, tmp_path):
    source = tiny.edited(tiny.source(), tmp_path / "source")
    write(source, {"modules.json": [{"path": "../elsewhere", "type": "Dense"}]})
    assert "outside the model's folder" in run("quantize", source, tmp_path / "out", status=1).err


def test_no_secret_reaches_the_serving_options(run, tmp_path, monkeypatch):
    names = ["option.hf-token", "option.hfToken", "HF_TOKEN", "option.db.passwd", "option.hf_token_2", "option.auth"]
    values = ["HF_TOKEN=private", "--api-key private", "https://me:private@host/a", "hf_private" + "a" * 30]
    public = ["option.max_num_tokens=9", "option.tokenizer_mode=slow", "option.eos_token_id=2", "option.dtype=fp16"]
    lines = [*(f"{name}=private" for name in names), *(f"option.extra{n}={value}" for n, value in enumerate(values))]
    lines += [*public, "option.model_id=/home/private/float", "option.quantize=fp8", "option.fp8_scheme=FP8_DYNAMIC"]
    write(tmp_path, {"serving.properties": "\n".join(lines)})
    for name in ("AWS_SECRET_KEY", "AWS_ACCESS_KEY_ID"):
        monkeypatch.setenv(f"OPTION_{name}", "private")
    run("quantize", tiny.source(), tmp_path / "out", "--options", tmp_path / "serving.properties")
    written = (tmp_path / "out/serving.properties").read_text().splitlines()
    assert written == [*public, "option.quantize=compressed-tensors"]


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_a_model_with_an_adapter_beside_it_is_refused_and_nothing_is_lost(run, command, tmp_path):
    source, out = tmp_path / "source", tiny.edited(tiny.source(), tmp_path / "out")
    tiny.load(None if command == "quantize" else HqqExtConfig()).save_pretrained(source)
    get_peft_model(tiny.load(folder=source), LoraConfig()).save_pretrained(source)
    before = tiny.contents(out)
    assert "both a model and an adapter" in run(command, source, out, "--overwrite", status=1).err
    assert tiny.contents(out) == before
