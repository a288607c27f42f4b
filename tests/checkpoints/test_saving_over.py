"""A save over an older model leaves the old one, the new one, or a load that raises."""

import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiny
from hf_quant_ext import HqqExtConfig


@pytest.fixture(scope="module")
def new():
    return tiny.load(HqqExtConfig(), folder=tiny.source(initializer_range=0.05))


def loads_as(model, folder, **options):
    return torch.equal(tiny.output(tiny.load(folder=folder, **options)), tiny.output(model))


@pytest.mark.parametrize("variant", [None, "small"])
@pytest.mark.parametrize("sizes", [("1GB", "30KB"), ("30KB", "1GB"), ("30KB", "60KB")])
def test_no_file_of_the_old_weights_is_left(new, sizes, variant, tmp_path):
    tiny.load(HqqExtConfig()).save_pretrained(tmp_path / "out", max_shard_size=sizes[0], variant=variant)
    for name in ("out", "fresh"):
        new.save_pretrained(tmp_path / name, max_shard_size=sizes[1], variant=variant)
    assert loads_as(new, tmp_path / "out", variant=variant)
    assert tiny.contents(tmp_path / "out") == tiny.contents(tmp_path / "fresh")


def test_a_variant_must_fit_the_config_that_it_shares(new, tmp_path):
    before = tiny.contents(tiny.edited(tiny.source(), tmp_path / "float"))
    with pytest.raises(FileExistsError, match=r"holds model\.safetensors, of another model"):
        new.save_pretrained(tmp_path / "float", variant="small")
    assert tiny.contents(tmp_path / "float") == before
    new.save_pretrained(tmp_path / "both")
    new.save_pretrained(tmp_path / "both", variant="copy")
    assert loads_as(new, tmp_path / "both") and loads_as(new, tmp_path / "both", variant="copy")


def test_weights_that_the_new_config_would_misread_are_set_aside(new, tmp_path):
    tiny.load().save_pretrained(tmp_path, variant="fp32")
    torch.save(tiny.load().state_dict(), tmp_path / "pytorch_model.bin")
    before = tiny.contents(tmp_path)
    with pytest.warns(UserWarning, match=r"so it is now .*\.old"):
        new.save_pretrained(tmp_path)
    assert all((tmp_path / f"{name}.old").read_bytes() == before[name] for name in before if "model" in name)
    for options in ({"variant": "fp32"}, {"use_safetensors": False}):
        with pytest.raises(OSError, match="no file named"):
            tiny.load(folder=tmp_path, **options)


def test_a_failed_push_keeps_the_save(new, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda *_, **__: type("Made", (), {"repo_id": "me/a"}))
    monkeypatch.setattr("huggingface_hub.ModelCard.load", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        new.save_pretrained(tmp_path, push_to_hub=True)
    assert loads_as(new, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("trials", ["8", "24"])
def test_random_interrupts(trials):
    command = [sys.executable, Path(tiny.__file__).with_name("save_trials.py"), "0", trials]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, timeout=600
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert "'old'" in result.stdout and "'nothing'" in result.stdout


@pytest.mark.parametrize("way", ["save_pretrained", "the command"])
def test_an_older_adapter_is_not_applied_to_the_new_model(new, way, run, tmp_path):
    tiny.load().save_pretrained(tmp_path)
    get_peft_model(tiny.load(), LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    adapter = (tmp_path / "adapter_model.safetensors").read_bytes()
    if way == "the command":
        run("quantize", tiny.source(initializer_range=0.05), tmp_path, "--overwrite")
    else:
        with pytest.warns(UserWarning, match=r"now adapter_.*\.old"):
            new.save_pretrained(tmp_path)
    assert loads_as(new, tmp_path) and (tmp_path / "adapter_model.safetensors.old").read_bytes() == adapter


def test_saves_into_one_folder_take_turns(new, tmp_path, monkeypatch):
    """Each pauses at every file that it moves, so that without a lock their files would mix."""
    rename, movers = Path.rename, []

    def slowly(path, target):
        movers.append(threading.get_ident())
        time.sleep(0.02)
        return rename(path, target)

    models = [new, tiny.load(HqqExtConfig()), tiny.load(HqqExtConfig(3, 32))]
    monkeypatch.setattr(Path, "rename", slowly)
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(lambda model: model.save_pretrained(tmp_path, max_shard_size="30KB"), models))
    assert len(list(itertools.groupby(movers))) == len(models)
    assert any(loads_as(model, tmp_path) for model in models) and not list(tmp_path.glob(".*"))
