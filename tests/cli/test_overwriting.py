"""The commands replace a model's own files, and nothing else."""

import itertools

import pytest
import torch

import tiny
from hf_quant_ext import HqqExtConfig

MINE = ["src/main.py", ".git/HEAD", "checkpoint-500/model.safetensors", "trainer_state.json", "notes.txt"]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def is_new_model(folder):
    return torch.equal(tiny.output(tiny.load(folder=folder)), tiny.output(tiny.load(HqqExtConfig())))


@pytest.mark.parametrize("here", [False, True])
def test_an_apps_config_does_not_make_its_folder_a_model(run, here, tmp_path, monkeypatch):
    app = fill(tmp_path / "app", MINE)
    (app / "config.json").write_text('{"port": 8000}')
    before = tiny.contents(app)
    monkeypatch.chdir(app if here else tmp_path)
    assert "not a model folder" in run("quantize", tiny.source(), app, "--overwrite", status=1).err
    assert tiny.contents(app) == before


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_what_shares_a_folder_with_the_old_model_stays(run, command, tmp_path):
    source, out = tiny.edited(tiny.source(), tmp_path / "source"), fill(tmp_path / "out", MINE)
    (source / "LICENSE").write_text("Terms.")
    if command == "convert":
        tiny.load(HqqExtConfig()).save_pretrained(source)
    tiny.load(None, "gpt2").save_pretrained(out, max_shard_size="100KB")
    stale = ["pytorch_model.bin", "model.fp16.safetensors", "added_tokens.json", "additional_chat_templates/a.jinja"]
    fill(out, [*stale, "LICENSE", "README.md"])
    printed = run(command, source, out, "--overwrite")
    assert is_new_model(out) and all((out / name).read_text() == name for name in MINE)
    assert not any((out / name).exists() for name in stale) and not list(out.glob("model-*"))
    assert ((out / "LICENSE").read_text(), (out / "LICENSE.old").read_text()) == ("Terms.", "LICENSE")
    assert "LICENSE.old" in printed.err and "---\nREADME.md\n" in (out / "README.md").read_text()


def test_a_trainers_checkpoint_may_replace_the_model_above_it(run, tmp_path):
    out = tiny.edited(tiny.source("gpt2"), tmp_path / "run")
    before = tiny.contents(source := tiny.edited(tiny.source(), out / "checkpoint-500"))
    run("quantize", source, out, "--overwrite")
    assert is_new_model(out) and tiny.contents(source) == before


@pytest.mark.parametrize("hops", [1, 2])
def test_what_the_sources_links_lead_through_is_never_replaced(run, hops, tmp_path):
    folders = [tiny.edited(tiny.source(), tmp_path / "files"), tmp_path / "links", tmp_path / "more links"][: hops + 1]
    for target, links in itertools.pairwise(folders):
        links.mkdir()
        for path in target.iterdir():
            (links / path.name).symlink_to(path)
    before = tiny.contents(folders[-1])
    assert "never replaced" in run("quantize", folders[-1], folders[-2], "--overwrite", status=1).err
    assert tiny.contents(folders[-1]) == before


@pytest.mark.parametrize("beside", [[], MINE])
def test_the_output_may_be_the_current_folder(run, beside, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(fill(here, beside))
    run("quantize", tiny.source(), ".", "--nbits", 8)
    assert "--overwrite" in run("quantize", tiny.source(), ".", status=1).err
    run("quantize", tiny.source(), ".", "--overwrite")
    assert is_new_model(".") and all((here / name).read_text() == name for name in beside)


def test_a_link_in_the_output_is_not_written_through(run, tmp_path):
    source = fill(tiny.edited(tiny.source(), tmp_path / "source"), ["qformer_tokenizer/vocab.txt"])
    out, elsewhere = tiny.edited(tiny.source(), tmp_path / "out"), fill(tmp_path / "elsewhere", ["vocab.txt"])
    (out / "qformer_tokenizer").symlink_to(elsewhere)
    assert "a file or a link" in run("quantize", source, out, "--overwrite", status=1).err
    assert tiny.contents(elsewhere) == {"vocab.txt": b"vocab.txt"}


def test_a_file_that_only_a_rare_tokenizer_would_read_is_not_deleted(run, tmp_path):
    out = fill(tiny.edited(tiny.source(), tmp_path / "out"), ["dict.txt", "emoji.json"])
    run("quantize", tiny.source(), out, "--overwrite")
    assert is_new_model(out) and all((out / name).read_text() == name for name in ("dict.txt", "emoji.json"))
