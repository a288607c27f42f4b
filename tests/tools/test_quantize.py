"""`quantize` on a model in memory, and the two ways to ship a fine-tune."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model, prepare_model_for_kbit_training

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig, quantize, summary
from hf_quant_ext.calibration.solve.blocks import BlockSolver
from hf_quant_ext.finetune import merging
from hf_quant_ext.finetune.restoring import as_float

DATA = tiny.token_ids(16, 64, seed=1)
FAST = HqqExtConfig(effort="fast", backend="reference")
pytestmark = pytest.mark.filterwarnings("ignore:A group size of 128", "ignore:This model will be saved as")


def tuned(model, size=0.1, **options):
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=4, **{"target_modules": "all-linear"} | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            parameter.data += torch.randn_like(parameter) * size
    return model.eval()


def weights(model):
    """Every matrix of the blocks, as one vector."""
    layers = [m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear) and ".layers." in name]
    return torch.cat([layer.weight.float().clone().flatten() for layer in layers]).detach()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", HqqExtConfig(lm_head_bits=4, embedding_bits=8)),
        ("llama", AwqExtConfig(effort="fast", calib_size=3, lm_head_bits=8)),
        ("gpt2", W8A8ExtConfig("static", calibration_data=DATA)),
        ("mixtral", Fp8ExtConfig(weight_granularity="tensor")),
        ("gemma", HqqExtConfig(effort="fast", lm_head_bits=8)),
        ("t5", HqqExtConfig(effort="fast")),
    ],
    ids=lambda value: getattr(value, "method", value),
)
def test_it_gives_the_tensors_that_from_pretrained_gives(family, config, tmp_path):
    folder = tiny.reading_bytes(
        family, tmp_path / "float", **({"tie_word_embeddings": False} if family == "llama" else {})
    )
    model = tiny.load(None, family, folder).train()
    assert quantize(model, config) is model and model.training
    model.save_pretrained(tmp_path / "ours")
    tiny.load(config, family, folder).save_pretrained(tmp_path / "loaded")
    assert tiny.same_tensors(tiny.stored(tmp_path / "ours"), tiny.stored(tmp_path / "loaded"))
    assert torch.equal(tiny.output(model.eval()), tiny.output(tiny.load(None, family, tmp_path / "ours")))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_model_that_was_never_loaded_quantizes_inside_any_module(family, tmp_path):
    built = tiny.auto(family).from_config(tiny.load(None, family).config).eval()
    holder = torch.nn.Sequential(built)
    assert quantize(holder, FAST) is holder and tiny.schemes(built)
    assert torch.equal(tiny.output(tiny.reload(built, tmp_path, family, quantization_config=FAST)), tiny.output(built))


@pytest.mark.parametrize("start", ["float", "lora", "qlora"])
def test_a_failure_leaves_the_model_as_it_was(start, monkeypatch, tmp_path):
    model = tiny.load(FAST if start == "qlora" else None, "llama")
    model = model if start == "float" else tuned(model, modules_to_save=["lm_head"])
    before = repr(model), copy.deepcopy(model.state_dict()), model.config.to_json_string(), tiny.output(model)
    solve = BlockSolver.solve

    def interrupted(self, block, layers, *more):
        if ".1." in layers[0].name:
            raise KeyboardInterrupt
        return solve(self, block, layers, *more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BlockSolver, "solve", interrupted)
        quantize(model, HqqExtConfig(calibration_data=DATA))
    assert (repr(model), model.config.to_json_string()) == (before[0], before[2])
    assert tiny.same_tensors(model.state_dict(), before[1]) and torch.equal(tiny.output(model), before[3])
    assert len(tiny.schemes(quantize(model, FAST))) == 14


def test_what_cannot_be_quantized_is_refused_with_the_cause():
    with pytest.raises(TypeError, match="Linear does not"):
        quantize(torch.nn.Linear(64, 64), FAST)
    with pytest.raises(TypeError, match="not dict"):
        quantize(tiny.load(), {"nbits": 4})
    with pytest.raises(ValueError, match="asks for 8 bits where the source has 4"):
        quantize(tiny.load(FAST), HqqExtConfig(8))
    with pytest.raises(ValueError, match="never loaded"):
        quantize(tiny.load().to("meta"), FAST)
    with pytest.raises(ValueError, match="PROMPT_TUNING adapter is not a change"):
        quantize(get_peft_model(tiny.load(), PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")), FAST)
    with pytest.raises(ValueError, match=r"q_proj.*adapter holds NaN"):
        quantize(tuned(tiny.load(), size=torch.nan), FAST)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"use_dora": True}), ("gemma", {"modules_to_save": ["lm_head"]}), ("gpt2", {"fan_in_fan_out": True})],
)
def test_both_routes_give_what_pefts_own_merge_gives(family, options, run, tmp_path):
    model = tuned(tiny.load(None, family), **options)
    model.save_pretrained(tmp_path / "lesson")
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny.load(FAST, family, tmp_path / "merged").save_pretrained(tmp_path / "expected")
    quantize(model, FAST).save_pretrained(tmp_path / "function")
    run("quantize", tmp_path / "lesson", tmp_path / "command", "--effort", "fast")
    for route, said in (("function", "a LORA adapter"), ("command", "the adapter lesson")):
        assert tiny.same_tensors(tiny.stored(tmp_path / route), tiny.stored(tmp_path / "expected"))
        assert torch.equal(*(tiny.output(tiny.load(None, family, tmp_path / name)) for name in (route, "expected")))
        card = (tmp_path / route / "README.md").read_text()
        assert f"with {said} merged in" in card and str(tmp_path) not in card


def test_an_adapter_that_transformers_loaded_is_merged_too(tmp_path):
    tuned(tiny.load()).save_pretrained(tmp_path / "lesson")
    model = tiny.load()
    model.load_adapter(tmp_path / "lesson")
    again = tiny.reload(quantize(model, FAST), tmp_path / "out")
    assert tiny.same_tensors(again.state_dict(), quantize(tuned(tiny.load()), FAST).state_dict())


@pytest.mark.parametrize("merged_first", [False, True])
def test_over_a_quantized_base_the_change_goes_into_the_original_weights(merged_first):
    fine = HqqExtConfig(8, effort="fast")
    expected = weights(tuned(tiny.load(), 0.01).merge_and_unload())
    model = tuned(tiny.load(FAST), 0.01)
    shipped = quantize(model.merge_and_unload() if merged_first else model, fine)
    assert tiny.distance(weights(shipped), expected) < 0.01 < 0.05 < tiny.distance(weights(tiny.load(FAST)), expected)


@pytest.mark.parametrize("config", [FAST, HqqExtConfig(3, 32, axis=0), Fp8ExtConfig()], ids=["4", "3", "fp8"])
def test_without_the_originals_a_small_change_survives_on_average(config, tmp_path):
    base = tiny.reload(tiny.load(config), tmp_path)
    old, model = weights(base), tuned(base, 0.002 if config.method == "fp8" else 0.003)
    change = weights(copy.deepcopy(model).merge_and_unload()) - old
    with pytest.warns(UserWarning, match="no checkpoint is known to hold them"):
        found = weights(quantize(model, config)) - old
    assert 0.85 < float(found @ change / change.square().sum()) < 1.15


@pytest.mark.parametrize("base", [None, FAST], ids=["float", "quantized"])
def test_a_change_that_is_finer_than_bfloat16_survives_the_merge(base):
    plain = tiny.load(dtype=torch.bfloat16)
    model = tuned(tiny.load(base, dtype=torch.bfloat16), 1e-4)
    change = torch.cat([m.get_delta_weight("default").flatten() for m in model.modules() if hasattr(m, "lora_A")])
    merged = merging.merged(model)
    as_float(merged, FAST)
    assert 0.9 < (weights(merged) - weights(plain)) @ change / change.square().sum() < 1.1


def test_a_second_fine_tune_keeps_the_first():
    first = quantize(tuned(tiny.load(FAST), 0.3), FAST)
    before = weights(first)
    with pytest.warns(UserWarning, match="no checkpoint is known to hold them"):
        second = quantize(tuned(first, 1e-4), FAST)
    assert tiny.distance(weights(second), before) < 0.05 < 0.3 < tiny.distance(weights(tiny.load()), before)


def test_other_weights_in_the_originals_place_are_not_used(tmp_path):
    folder = tiny.edited(tiny.source("llama"), tmp_path / "float")
    model = tuned(copy.deepcopy(tiny.load(FAST, folder=folder)))
    other = tiny.load()
    for parameter in other.parameters():
        parameter.data = parameter.data * 1.1
    other.save_pretrained(folder)
    with pytest.warns(UserWarning, match="now has other weights"):
        quantize(model, FAST)


def test_a_model_that_peft_cast_to_float32_ships_in_its_own_dtype():
    model = tuned(prepare_model_for_kbit_training(tiny.load(FAST, dtype=torch.bfloat16)))
    shipped = quantize(model, FAST)
    assert {p.dtype for p in shipped.parameters() if p.is_floating_point()} == {torch.bfloat16}
    assert summary(shipped).total_bytes == summary(tiny.load(FAST, dtype=torch.bfloat16)).total_bytes


def test_weights_from_dequantize_are_refused_where_a_change_would_round_away(tmp_path):
    tuned(tiny.load(FAST)).merge_and_unload().dequantize().save_pretrained(tmp_path / "float")
    for config in (FAST, Fp8ExtConfig()):
        with pytest.raises(ValueError, match=r"came from dequantize.*round away"):
            tiny.load(config, folder=tmp_path / "float")
    tiny.load(HqqExtConfig(3), folder=tmp_path / "float").save_pretrained(tmp_path / "out")
    assert "dequantized" not in (tmp_path / "out/config.json").read_text()


def test_the_command_takes_a_quantized_base_and_refuses_one_that_does_not_fit(run, tmp_path):
    lesson, out = tmp_path / "lesson", tmp_path / "out"
    model = tuned(tiny.reload(tiny.load(FAST), tmp_path / "base"))
    model.save_pretrained(lesson)
    run("quantize", lesson, out, "--effort", "fast")
    assert tiny.same_tensors(tiny.load(folder=out).state_dict(), quantize(model, FAST).state_dict())
    shallow = tiny.source("llama", num_hidden_layers=1)
    assert "have no counterpart" in run("quantize", lesson, tmp_path / "no", "--base", shallow, status=1).err
    assert "is a whole model" in run("quantize", shallow, tmp_path / "no", "--base", shallow, status=1).err
    assert "is an adapter" in run("generate", lesson, "Hello", status=1).err
    settings = json.loads((lesson / "adapter_config.json").read_text())
    (lesson / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "/moved/far/away"}))
    assert "--base says where" in run("quantize", lesson, tmp_path / "no", status=1).err
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "lora"),
        ("peft_type", None),
        ("r", 4.0),
        ("r", "4"),
        ("lora_alpha", float("nan")),
        ("lora_dropout", None),
    ],
)
def test_a_bad_setting_of_an_adapter_is_named(run, tmp_path, key, value):
    tuned(tiny.load(folder=tiny.source("llama"))).save_pretrained(tmp_path / "lesson")
    path = tmp_path / "lesson/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    error = run("quantize", path.parent, tmp_path / "no", status=1).err
    assert f"adapter_config.json has {key} = {value!r}" in error
    assert not (tmp_path / "no").exists()


def test_whole_steps_are_each_layers_own(tmp_path):
    """Here the main scheme is coarser than the old one, which needs no rounding, and the override is the old one."""
    base = tiny.reload(tiny.load(FAST), tmp_path)
    old, model = weights(base), tuned(base, 0.003)
    change = weights(copy.deepcopy(model).merge_and_unload()) - old
    with pytest.warns(UserWarning, match="no checkpoint is known to hold them"):
        found = weights(quantize(model, HqqExtConfig(3, effort="fast", overrides={"layers": {"nbits": 4}}))) - old
    assert 0.85 < float(found @ change / change.square().sum()) < 1.15


@pytest.mark.parametrize("trained", [[], ["pooler"]])
def test_the_command_invents_no_weight_that_the_base_lacks_and_drops_none(trained, run, tmp_path):
    def change(tensors):
        del tensors["pooler.dense.weight"], tensors["pooler.dense.bias"]
        tensors["extra.weight"] = torch.arange(12.0).view(3, 4)

    base = tiny.edited(tiny.source("bert"), tmp_path / "base", tensors=change)
    model = tuned(tiny.load(None, "bert", base), target_modules=["query"], modules_to_save=trained)
    model.save_pretrained(tmp_path / "lesson")
    run("quantize", tmp_path / "lesson", tmp_path / "out", "--effort", "fast")
    stored = tiny.stored(tmp_path / "out")
    assert any("pooler" in key for key in stored) == bool(trained)
    assert torch.equal(stored["extra.weight"], torch.arange(12.0).view(3, 4))


@pytest.mark.parametrize("through", ["peft", "transformers"])
def test_an_adapter_over_folded_scales_is_not_merged_into_the_float_base(through, run, tmp_path):
    model, lesson = tiny.load(HqqExtConfig(effort="fast", calibration_data=DATA)), tmp_path / "lesson"
    model.save_pretrained(tmp_path / "folded")
    model = tuned(model) if through == "peft" else model.add_adapter(LoraConfig(r=4)) or model
    model.save_pretrained(lesson)
    assert "fits only that one" in run("quantize", lesson, tmp_path / "out", "--effort", "fast", status=1).err
    run("quantize", lesson, tmp_path / "out", "--effort", "fast", "--base", tmp_path / "folded")
    tuned(tiny.load()).save_pretrained(lesson)
    run("quantize", lesson, tmp_path / "again", "--effort", "fast")


def test_summary_takes_any_module():
    model = tiny.load(FAST)
    whole, holder = summary(model), summary(torch.nn.Sequential(model, torch.nn.Linear(8, 4)))
    assert [layer.name for layer in holder.layers] == [*(f"0.{layer.name}" for layer in whole.layers), "1"]
    assert holder.total_bytes == whole.total_bytes + 36 * 4
    assert summary(model.model.layers[0]).quantized_bytes == whole.quantized_bytes / 2
    assert "0 bytes in all" in str(summary(torch.nn.ReLU()))
    with pytest.raises(TypeError, match="not a str"):
        summary("some/model")
