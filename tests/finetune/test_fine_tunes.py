"""Fine-tunes as people make them, judged by PEFT's own forward."""

import json
import shutil

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModel, AutoTokenizer, GenerationConfig

import tiny
from hf_quant_ext import HqqExtConfig, quantize

FINE = HqqExtConfig(8, effort="fast", backend="reference")
FLAGS = ("--nbits", 8, "--effort", "fast")
V1, MAIN = "1" * 40, "2" * 40


def trained(model, config, size=0.2):
    model = get_peft_model(model, config)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += size * torch.randn_like(parameter)
    return model.eval()


def lora(**options):
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], **options)


@pytest.mark.parametrize(
    "config",
    [
        peft.LNTuningConfig(target_modules=["input_layernorm", "norm"]),
        peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoHaConfig(r=4, target_modules=["v_proj", "down_proj"]),
        LoraConfig(r=4, target_modules=["embed_tokens", "down_proj"], lora_dropout=0.5),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_any_kind_of_adapter_ships_with_its_effect(config, run, tmp_path):
    model = trained(tiny.load(), config, size=1.0 if config.peft_type == "IA3" else 0.2)
    model.save_pretrained(tmp_path / "lesson")
    expected = tiny.output(model)
    run("quantize", tmp_path / "lesson", tmp_path / "out", *FLAGS)
    for shipped in (tiny.load(folder=tmp_path / "out"), quantize(model.train(), FINE).eval()):
        assert tiny.distance(tiny.output(shipped), expected) < 0.03 < 0.1 < tiny.error(tiny.load(), shipped)


def test_an_adapter_that_is_switched_off_is_not_merged(tmp_path):
    model = trained(tiny.load(), lora(modules_to_save=["lm_head"]))
    model.base_model.disable_adapter_layers()
    shipped = tiny.reload(quantize(model, FINE), tmp_path)
    assert tiny.same_tensors(shipped.state_dict(), tiny.load(FINE).state_dict())
    assert "merged in" not in (tmp_path / "README.md").read_text()


def test_a_merge_that_differs_from_pefts_forward_is_refused(monkeypatch):
    model, delta = trained(tiny.load(), lora()), peft.tuners.lora.Linear.get_delta_weight
    before = tiny.output(model)
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *given: 0.8 * delta(*given))
    with pytest.raises(ValueError, match=r"q_proj.*differs from PEFT's own"):
        quantize(model, FINE)
    assert torch.equal(tiny.output(model), before)


@pytest.mark.parametrize(("rows", "with_tokenizer"), [(258, False), (320, True), (252, False)])
def test_the_vocabulary_has_the_size_of_the_adapters_tensors(rows, with_tokenizer, run, tmp_path):
    base = tiny.load()
    base.resize_token_embeddings(rows, mean_resizing=False)
    model = trained(base, lora(modules_to_save=["embed_tokens", "lm_head"]))
    model.save_pretrained(tmp_path / "lesson")
    if with_tokenizer:
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["<one>", "<two>"])
        tokenizer.save_pretrained(tmp_path / "lesson")
    run("quantize", tmp_path / "lesson", tmp_path / "out", *FLAGS)
    assert tiny.error(tiny.load(folder=tmp_path / "out"), model) < 0.03


def test_the_adapters_tokenizer_replaces_the_bases_and_its_end_token_stops(run, tmp_path):
    base, lesson = tiny.with_tokenizer("llama", tmp_path / "base"), tmp_path / "lesson"
    trained(tiny.load(folder=base), lora()).save_pretrained(lesson)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = "w7 {{ messages[0].content }}", "w6"
    tokenizer.save_pretrained(lesson)
    (lesson / "chat_template.jinja").unlink()
    settings = json.loads((lesson / "tokenizer_config.json").read_text())
    (lesson / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": tokenizer.chat_template}))
    run("quantize", lesson, tmp_path / "out", *FLAGS)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [6, 2]
    assert (tmp_path / "out/LICENSE").exists()


def test_an_adapter_on_the_body_of_a_language_model_is_merged(run, tmp_path):
    model = trained(AutoModel.from_pretrained(tiny.source()), lora(task_type="FEATURE_EXTRACTION"))
    model.save_pretrained(tmp_path / "lesson")
    run("quantize", tmp_path / "lesson", tmp_path / "out", *FLAGS)
    assert tiny.error(AutoModel.from_pretrained(tmp_path / "out"), model) < 0.03


def test_repeated_blocks_are_refused_by_name(run, tmp_path):
    model = trained(tiny.load(), lora(layer_replication=[(0, 2), (1, 2)]))
    model.save_pretrained(tmp_path / "lesson")
    assert "layer_replication" in run("quantize", tmp_path / "lesson", tmp_path / "out", status=1).err
    with pytest.raises(ValueError, match="layer_replication"):
        quantize(model, FINE)


def with_other_matrices(folder):
    def change(tensors):
        for key in (key for key in tensors if key.endswith("proj.weight")):
            tensors[key] = tensors[key] + 0.5 * tensors[key].std() * torch.randn_like(tensors[key])

    return tiny.edited(tiny.source(), folder, tensors=change)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """org/base in the Hub's cache, with no network. Its main branch has moved on from the tag v1."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = tmp_path / "cache/models--org--base"
    shutil.copytree(tiny.source(), folder / "snapshots" / V1)
    with_other_matrices(folder / "snapshots" / MAIN)
    shutil.copytree(tiny.source(), folder / "snapshots" / MAIN / "older")
    (folder / "refs").mkdir()
    for name, commit in (("v1", V1), ("main", MAIN)):
        (folder / "refs" / name).write_text(commit)
    return "org/base"


@pytest.mark.parametrize("where", [{"revision": "v1"}, {"subfolder": "older"}], ids=str)
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_fine_tune_goes_into_the_very_weights_that_were_quantized(repository, where, is_reloaded, run, tmp_path):
    base = tiny.load(FINE, folder=repository, **where)
    model = trained(tiny.reload(base, tmp_path / "base") if is_reloaded else base, lora())
    model.save_pretrained(tmp_path / "lesson", save_embedding_layers=False)
    expected = tiny.output(model)
    assert "cannot be merged" not in run("quantize", tmp_path / "lesson", tmp_path / "out", *FLAGS).err
    with tiny.no_warnings():
        shipped = quantize(model, FINE)
    for found in (tiny.load(folder=tmp_path / "out"), shipped):
        assert tiny.distance(tiny.output(found), expected) < 0.03


@pytest.mark.parametrize("bits", [4, 8])
def test_other_matrices_with_the_same_norms_are_not_taken_for_the_originals(bits, tmp_path):
    folder = tiny.edited(tiny.source(), tmp_path / "float")
    base = tiny.reload(tiny.load(HqqExtConfig(bits), folder=folder), tmp_path / "base")
    base.hf_quantizer.loaded_from = {"pretrained_model_name_or_path": with_other_matrices(tmp_path / "changed")}
    model = trained(base, lora())
    expected = tiny.output(model)
    with pytest.warns(UserWarning, match="now has other weights, such as model.layers.0"):
        assert tiny.distance(tiny.output(quantize(model, FINE)), expected) < 0.03


@pytest.mark.parametrize("family", ["llama", "llava"])
def test_another_model_of_the_same_config_is_untouched(family, tmp_path):
    config = AutoConfig.from_pretrained(tiny.source(family))
    first, second = (tiny.auto(family).from_config(config).eval() for _ in range(2))
    quantize(first, FINE)
    assert torch.equal(tiny.output(tiny.reload(second, tmp_path, family)), tiny.output(second))
