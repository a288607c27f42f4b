"""`rotate=True`, and compressed-tensors' `transform_config`."""

import json

import pytest
import torch

import exporting
import tiny
import transformed
from hf_quant_ext import CheckpointError, Fp4ExtConfig, HqqExtConfig, W8A8ExtConfig, convert, set_backend

CONFIGS = {
    "hqq": HqqExtConfig(rotate=True),
    "mixed": HqqExtConfig(
        rotate=True, lm_head_bits=8, modules_to_not_convert=["layers.0.mlp"], overrides={"o_proj": {"rotate": False}}
    ),
    "w8a8": W8A8ExtConfig(rotate=True),
    "static": W8A8ExtConfig("static", "tensor", rotate=True, force_static=True, calibration_data="builtin"),
    "nvfp4": Fp4ExtConfig(rotate=True),
}
FOREIGN = tiny.DATA / "other_tools/ct-rotated"


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rotated")
    with tiny.no_warnings():
        exporting.saved(HqqExtConfig(rotate=True), folder, "mistral")
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_compressed_tensors_own_transform_gives_our_logits(name, tmp_path):
    tiny.needs("compressed_tensors")
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    dtype = torch.bfloat16 if name == "nvfp4" else torch.float32  # the one in which it expands FP4
    model = tiny.load(CONFIGS[name], "mistral", tiny.source("mistral", initializer_range=0.1), dtype=dtype)
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(tiny.output(tiny.load(None, "mistral", tmp_path / "ours")), tiny.output(model))
    set_backend(model, "reference")

    def as_a_stock_checkpoint(config):
        del config["hf_quant_ext"], config["transform_config"]
        del config["config_groups"]["group_0"]["open_with_import_hf_quant_ext"]

    stock = tiny.load(None, "mistral", tiny.edited(tmp_path / "ours", tmp_path / "stock", as_a_stock_checkpoint))
    assert type(stock.hf_quantizer).__module__.startswith("transformers") and tiny.error(stock, model) > 0.5
    transforms = TransformConfig.model_validate(stored_config(tmp_path / "ours")["transform_config"])
    for group in transforms.config_groups.values():  # the rest is in the weights already
        group.apply = [step for step in group.apply if step.is_online()]
    apply_transform_config(stock, transforms)
    assert tiny.error(stock, model) < (1e-4 if name in ("hqq", "mixed") else 0.03)


@pytest.mark.parametrize(
    ("make", "family"),
    [
        (lambda **given: HqqExtConfig(3, zero_point="float", effort="fast", **given), "gpt2"),
        (lambda **given: HqqExtConfig(calibration_data="builtin", effort="best", **given), "llama"),
        (lambda **given: Fp4ExtConfig(quantize_activations=True, **given), "llama"),
        (lambda **given: Fp4ExtConfig("mxfp4", **given), "bert"),
    ],
)
@pytest.mark.filterwarnings("ignore:transformers runs this model")
def test_other_settings_lose_no_more_than_without_it(make, family, tmp_path):
    model, plain = tiny.load(make(rotate=True), family), tiny.load(None, family)
    assert {scheme.rotation for scheme in tiny.schemes(model).values()} == {64}
    assert tiny.error(model, plain) < 1.25 * tiny.error(tiny.load(make(), family), plain)
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path, family)), tiny.output(model))


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_it_spreads_outliers_before_inputs_are_rounded(activations, tmp_path):
    folder = tiny.reading_bytes("mistral", tmp_path)
    given = {"calibration_data": tiny.token_ids(16, 64), "fold_scales": False, "force_static": True}
    rotated, plain = (
        tiny.error(
            tiny.load(W8A8ExtConfig(activations, rotate=rotate, **given), folder=folder), tiny.load(folder=folder)
        )
        for rotate in (True, False)
    )
    assert rotated < 0.75 * plain


def test_stock_transformers_raises(saved):
    code = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    with pytest.raises(AssertionError, match="open_with_import_hf_quant_ext"):
        tiny.python(code, saved)


def test_exports_that_cannot_hold_it_raise(saved, tmp_path):
    for to, out in (("awq", "awq"), ("mlx", "mlx"), ("gguf", "a.gguf")):
        with pytest.raises(CheckpointError, match="rotated by 64"):
            convert(saved, tmp_path / out, to)
        assert 0 < convert(saved, tmp_path / out, to, requantize=True).added_error < (0.12 if to == "awq" else 0.01)
    assert not convert(saved, tmp_path / "own", "hqq_ext").changed_layers
    assert not convert(tmp_path / "own", tmp_path / "back").changed_layers
    assert stored_config(tmp_path / "back")["transform_config"] == stored_config(saved)["transform_config"]
    exporting.saved(Fp4ExtConfig("mxfp4", rotate=True, effort="fast"), tmp_path / "fp4", "mistral")
    with pytest.raises(CheckpointError, match="rotated by 64"):
        convert(tmp_path / "fp4", tmp_path / "b.gguf", "gguf")


def test_experts_are_rotated_only_by_name_and_then_leave_the_standard_format(tmp_path):
    with pytest.warns(UserWarning, match="Experts are not rotated"):
        model = tiny.load(HqqExtConfig(rotate=True), "mixtral")
    assert {"experts" in name for name, scheme in tiny.schemes(model).items() if scheme.rotation} == {False}
    assert tiny.schemes(tiny.reload(model, tmp_path / "some", "mixtral")) == tiny.schemes(model)
    config = HqqExtConfig(overrides={"experts": {"rotate": True}}, modules_to_not_convert="self_attn")
    with pytest.warns(UserWarning, match="saved as hqq_ext.*rotation of experts"):
        model = tiny.load(config, "mixtral")
    assert tiny.share_lost(model, tiny.load(None, "mixtral"), "experts") < 0.3
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path / "all", "mixtral")), tiny.output(model))


def test_a_width_that_64_does_not_divide_is_named(tmp_path):
    with pytest.warns(UserWarning, match="64 does not divide the width of.*down_proj"):
        model = tiny.load(
            HqqExtConfig(group_size=32, rotate=True), "mistral", tiny.source("mistral", intermediate_size=96)
        )
    assert {name.rpartition(".")[2] for name, x in tiny.schemes(model).items() if not x.rotation} == {"down_proj"}
    assert tiny.schemes(tiny.reload(model, tmp_path, "mistral")) == tiny.schemes(model)


def test_what_is_said_of_vllm(saved, run, tmp_path):
    verdict = json.loads(run("inspect", saved, "--json").out)["vllm"]
    assert verdict["opens"] and "cannot shard" in verdict["note"]
    assert "no layer that has a bias" in run("quantize", tiny.source("qwen2"), tmp_path / "out", "--rotate").err
    assert not json.loads(run("inspect", tmp_path / "out", "--json").out)["vllm"]["opens"]


def test_a_layer_that_is_left_out_is_found_under_vllms_own_prefix(tmp_path):
    from compressed_tensors.utils import is_match

    config = HqqExtConfig(rotate=True, effort="fast", modules_to_not_convert=["layers.1.mlp"])
    tiny.load(config, "qwen2_5_vl").save_pretrained(tmp_path)
    step = stored_config(tmp_path)["transform_config"]["config_groups"]["rotation_64"]["apply"][0]
    names = [f"language_model.model.layers.{block}.mlp.down_proj" for block in (0, 1)]
    assert [is_match(name, torch.nn.Linear(1, 1), step["targets"], step["ignore"]) for name in names] == [True, False]


def group(config):
    return next(iter(config["transform_config"]["config_groups"].values()))


REFUSED = {
    "'random-hadamard' transform": lambda config: group(config).update(type="random-hadamard"),
    "randomized": lambda config: group(config).update(randomize=True),
    "head_dim is 48": lambda config: group(config).update(head_dim=48),
    "do not divide": lambda config: group(config).update(head_dim=4096),
    "transform at 'output'": lambda config: group(config)["apply"][0].update(location="output"),
    "do not undo": lambda config: group(config)["apply"].pop(),
    "'seed'": lambda config: group(config).update(seed=3),
    "several transforms": lambda config: config["transform_config"]["config_groups"].update(again=group(config)),
    "lm_head is rotated": lambda config: group(config)["apply"][0].update(ignore=[]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_transforms_that_we_do_not_run_are_refused(message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        tiny.load(folder=tiny.edited(FOREIGN, tmp_path, REFUSED[message]))


def test_a_stored_matrix_must_be_the_one_that_we_multiply_by(tmp_path):
    name, size = (
        next(iter(stored_config(FOREIGN)["transform_config"]["config_groups"])),
        group(stored_config(FOREIGN))["head_dim"],
    )
    key, matrix = f"model.layers.1.mlp.up_proj.{name}_input.weight", transformed.hadamard(size, size).sign().float()
    found = tiny.load(folder=tiny.edited(FOREIGN, tmp_path, tensors=lambda tensors: tensors.update({key: matrix})))
    assert torch.equal(tiny.output(found), tiny.output(tiny.load(folder=FOREIGN)))
    with pytest.raises(Exception, match="not the Hadamard matrix"):
        tiny.load(folder=tiny.edited(FOREIGN, tmp_path, tensors=lambda tensors: tensors.update({key: matrix.flip(0)})))
