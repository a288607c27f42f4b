"""Checkpoints that other tools wrote, against the logits that those tools computed."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import HqqConfig

import hf_quant_ext
import tiny
from hf_quant_ext import CheckpointError, HqqExtConfig, set_backend, summary
from hf_quant_ext.checkpoints.ownership import enabled, is_ours_to_open
from tiny import edited

OTHERS = tiny.DATA / "other_tools"
# With activations, a last-bit difference in one layer can round a value the other way in the next.
TOLERANCES = {
    "autoawq": 2e-3,
    "ct-w4a16": 2e-3,
    "ct-w4a16-asym": 2e-3,
    "ct-rotated": 2e-3,
    "hqq-v4": 2e-3,
    "hqq-v4-axis0": 2e-3,
    "ct-fp8": 0.02,
    "ct-w8a8-static": 0.02,
    "gptq-sym": 2e-3,
    "gptq-actorder": 2e-3,
    "auto-round": 2e-3,
    "ct-nvfp4a16": 2e-3,
    "ct-mxfp4": 2e-3,
    "modelopt-nvfp4": 2e-3,
}


def ours(folder, family="llama", **options):
    with enabled():
        model = tiny.load(None, family, folder, dtype=torch.float32, **options)
    set_backend(model, "reference")
    return model


def error(model, folder):
    expected = load_file(folder / "expected.safetensors")
    return tiny.distance(model(expected["input_ids"])[0].detach(), expected["logits"])


@pytest.mark.parametrize("name", TOLERANCES)
def test_it_gives_its_writers_logits_before_and_after_saving_again(name, tmp_path):
    model = ours(OTHERS / name)
    assert len(tiny.schemes(model)) == 14
    assert error(model, OTHERS / name) < TOLERANCES[name]
    model.save_pretrained(tmp_path)
    again = ours(tmp_path)
    assert tiny.same_tensors(again.state_dict(), model.state_dict())
    assert error(again, OTHERS / name) == error(model, OTHERS / name)
    if name != "hqq-v4-axis0":
        set_backend(again, "cpu")
        assert error(again, OTHERS / name) < 0.05


def test_modelopts_fp8_gives_its_writers_logits_but_for_the_activations_that_it_asks_us_to_round(tmp_path):
    folder = OTHERS / "modelopt-fp8"
    (model := ours(folder)).save_pretrained(tmp_path)
    assert {str(scheme) for scheme in tiny.schemes(model).values()} == {"fp8, per tensor, static activations"}
    assert error(model, folder) == error(ours(tmp_path), folder) < 0.1
    assert error(model.dequantize(), folder) < 2e-3


@pytest.mark.parametrize(
    "folder", sorted((tiny.DATA / "released").glob("*/*")), ids=lambda path: "/".join(path.parts[-2:])
)
def test_what_a_release_wrote_still_opens(folder):
    family = json.loads((folder / "config.json").read_text())["model_type"]
    model = ours(folder, family)
    assert error(model, folder) < (0.02 if any(s.rounds_inputs for s in tiny.schemes(model).values()) else 1e-4)


def test_settings_and_figures_under_their_older_keys_survive_a_save(tmp_path):
    folder = tiny.DATA / "released/5745f33"
    config = tiny.reload(ours(folder / "later-settings"), tmp_path / "settings").config.quantization_config
    assert (config.effort, config.fold_scales, config.embedding_bits) == ("best", True, 8)
    ours(folder / "comparison", "bert").save_pretrained(tmp_path / "figures")
    assert "Cosine to the base model" in (tmp_path / "figures/README.md").read_text()


def test_the_import_takes_only_what_stock_transformers_cannot_open(monkeypatch):
    tiny.needs("compressed_tensors")

    def opener(name):
        return type(tiny.load(folder=OTHERS / name).hf_quantizer).__module__.split(".")[0]

    assert [opener(name) for name in ("ct-w4a16", "autoawq", "hqq-v4")] == [
        "transformers",
        "hf_quant_ext",
        "hf_quant_ext",
    ]
    hf_quant_ext.enable()
    try:
        assert opener("ct-w4a16") == "hf_quant_ext"
    finally:
        hf_quant_ext.enable(False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)
    assert opener("ct-w4a16") == "hf_quant_ext"


@pytest.mark.parametrize("method", ["sparseml", "compressed_tensors"])
def test_older_names_of_compressed_tensors(method, tmp_path):
    model = tiny.load(folder=edited(OTHERS / "ct-w4a16", tmp_path, lambda config: config.update(quant_method=method)))
    assert len(tiny.schemes(model)) == 14 and error(model, tmp_path) < 0.03


def test_several_groups_with_patterns_and_class_names(tmp_path):
    tiny.needs("compressed_tensors")

    def config(settings):
        other = json.loads((OTHERS / "ct-w4a16-asym/config.json").read_text())["quantization_config"]
        settings["config_groups"]["mlp"] = other["config_groups"]["group_0"] | {"targets": [r"re:.*\.mlp\."]}
        settings["ignore"] = ["re:lm_"]

    def tensors(found):
        found.update({key: tensor for key, tensor in tiny.stored(OTHERS / "ct-w4a16-asym").items() if ".mlp." in key})

    folder = edited(OTHERS / "ct-w4a16", tmp_path, config, tensors)
    model = ours(folder)
    assert {(name.split(".")[3], s.zero_point) for name, s in tiny.schemes(model).items()} == {
        ("mlp", "int"),
        ("self_attn", "none"),
    }
    assert tiny.distance(tiny.output(model), tiny.output(tiny.load(folder=folder, dtype=torch.float32))) < 2e-3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda config: config["config_groups"]["group_0"].update(format="marlin-24"), "marlin-24"),
        (lambda config: config["config_groups"]["group_0"].update(format="nvfp4-pack-quantized"), "nvfp4"),
        (lambda config: config.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (lambda config: config.update(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name_where_stock_transformers_cannot_try(change, named, tmp_path):
    folder = edited(
        OTHERS / "ct-w4a16", tmp_path, lambda config: (change(config), config.update(quant_method="sparseml"))
    )
    with pytest.raises(CheckpointError, match=named):
        ours(folder)


def test_what_we_do_not_run_goes_to_the_stock_quantizer():
    tiny.needs("compressed_tensors")
    from transformers.quantizers.auto import AutoQuantizationConfig

    config = json.loads((OTHERS / "ct-w8a8-static/config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"]["symmetric"] = False
    with enabled():
        assert type(AutoQuantizationConfig.from_dict(config)).__name__ == "CompressedTensorsConfig"


def rewritten(family, folder, config, encode, skip=("lm_head",), **changes):
    """Another tool's checkpoint of a float model, and the model with the values that it holds."""
    source, values = tiny.source(family, **changes), {}

    def tensors(found):
        values.update(found)
        for key in [k for k, t in found.items() if t.dim() == 2 and "embed" not in k and not any(s in k for s in skip)]:
            values[key], parts = encode(key, found.pop(key))
            found.update({key.removesuffix("weight") + name: part for name, part in parts.items()})

    edited(source, folder / "quantized", lambda settings: settings.update(config), tensors)
    return folder / "quantized", tiny.load(
        None, family, edited(source, folder / "float", tensors=lambda found: found.update(values))
    )


@pytest.mark.parametrize(
    ("nbits", "axis", "group_size", "as_float"),
    [(bits, axis, 32, False) for bits in (1, 1.58, 2, 3, 4, 5, 6, 8) for axis in (0, 1)]
    + [(4, 1, 128, False), (4, 1, 64, True), (3, 1, 64, True), (8, 1, None, False)],
)
def test_hqq_layers_from_the_library_itself(nbits, axis, group_size, as_float, tmp_path):
    tiny.needs("hqq")
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    def encode(key, weight):
        bits = 8 if "down_proj" in key else nbits  # layers may differ
        config = BaseQuantizeConfig(bits, group_size, axis=axis, view_as_float=as_float)
        layer = HQQLinear.from_weights(weight, None, config, compute_dtype=torch.float32, device="cpu")
        return layer.dequantize(), {name: part for name, part in layer.state_dict().items() if part is not None}

    flat = {"quant_method": "hqq", "nbits": nbits, "group_size": group_size, "axis": axis}
    folder, expected = rewritten("llama", tmp_path, flat, encode)
    model = ours(folder)
    assert len(tiny.schemes(model)) == 14
    assert tiny.distance(tiny.output(model), tiny.output(expected)) < 1e-5


@pytest.mark.parametrize(
    ("family", "version", "skip"),
    [
        ("llama", "GEMV", []),
        ("mixtral", "gemm", ["gate"]),
        ("llava", "gemm", ["vision_tower", "multi_modal_projector"]),
        ("whisper", "gemm", ["encoder.layers"]),
    ],
)
def test_awq_layers_packed_by_autoawq_itself(family, version, skip, tmp_path):
    def encode(key, weight):
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        scales = (torch.rand(len(weight), weight.shape[1] // 32) * 0.004 + 0.002).half().float()
        zeros = torch.randint(16, scales.shape).float()
        linear.weight.data = (
            torch.randint(16, weight.shape) - zeros.repeat_interleave(32, 1)
        ) * scales.repeat_interleave(32, 1)
        grids = (scales.T.contiguous(), zeros.T.contiguous()) if version == "gemm" else (scales, zeros)
        return linear.weight.data, tiny.autoawq_layer(version).from_linear(linear, 4, 32, False, *grids).state_dict()

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": version, "modules_to_not_convert": skip}
    folder, expected = rewritten(family, tmp_path, config, encode, ["lm_head", *skip])
    model = ours(folder, family)
    assert tiny.distance(tiny.output(model), tiny.output(expected)) < 1e-5
    model.save_pretrained(tmp_path / "again")
    assert version == "GEMV" or tiny.same_tensors(tiny.stored(tmp_path / "again"), tiny.stored(folder))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("kind", ["static", "dynamic", "blocks"])
def test_the_fp8_method(kind, family, tmp_path):
    def encode(key, weight):
        side = 128 if kind == "blocks" else 1024
        scales = torch.rand(-(-len(weight) // side), -(-weight.shape[1] // side)) * 1e-3 + 1e-3
        full = scales.repeat_interleave(side, 0).repeat_interleave(side, 1)[: len(weight), : weight.shape[1]]
        parts = {"weight": (weight / full).to(torch.float8_e4m3fn)}
        parts |= {"weight_scale_inv": scales} if kind == "blocks" else {"weight_scale": scales[0, 0]}
        return parts["weight"].float() * full, parts | ({"input_scale": torch.tensor(0.02)} if kind == "static" else {})

    config = {"quant_method": "fp8", "activation_scheme": "static" if kind == "static" else "dynamic"}
    config |= {"weight_block_size": [128, 128]} if kind == "blocks" else {}
    folder, expected = rewritten(
        family, tmp_path, config, encode, ["lm_head", "gate."], hidden_size=256, intermediate_size=192
    )
    model = ours(folder, family)
    assert tiny.share_lost(model, expected) < 0.1
    model.save_pretrained(tmp_path / "again")
    assert tiny.same_tensors(ours(tmp_path / "again", family).state_dict(), model.state_dict())
    assert tiny.same_tensors(dict(sorted(model.dequantize().state_dict().items())), expected.state_dict())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_asymmetric_zero_points_mean_the_same_to_compressed_tensors(family, tmp_path):
    tiny.needs("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    model = tiny.load(HqqExtConfig(group_size=32, overrides={"layers": {"zero_point": "int"}}), family)
    model.model.layers[0].self_attn.o_proj.weight_zero_point.zero_()
    again = tiny.reload(model, tmp_path / "packed", family)
    again.dequantize().save_pretrained(tmp_path / "float")
    tensors, floats = tiny.stored(tmp_path / "packed"), tiny.stored(tmp_path / "float")
    (group,) = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"][
        "config_groups"
    ].values()
    stems = [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]
    assert len(stems) == {"llama": 14, "qwen3_moe": 32}[family]
    for stem in stems:
        parts = {f"weight{tail}": tensors[stem + tail] for tail in ("_packed", "_scale", "_zero_point", "_shape")}
        theirs = BaseCompressor.get_value_from_registry("pack-quantized").decompress(parts, QuantizationScheme(**group))
        assert torch.equal(theirs["weight"], floats[stem])


def test_transformers_own_hqq_config_works_again(tmp_path):
    model = tiny.load(HqqConfig(nbits=4, group_size=64, axis=1, skip_modules=["lm_head", "down_proj"]))
    assert {str(scheme) for scheme in tiny.schemes(model).values()} == {"4-bit, group 64, float zeros"}
    assert len(tiny.schemes(model)) == 12
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path)), tiny.output(model))
    dynamic = {"self_attn.o_proj": {"nbits": 8, "group_size": 32}, "mlp.down_proj": {"nbits": 3, "group_size": 64}}
    rows = [layer for layer in summary(tiny.load(HqqConfig(dynamic_config=dynamic))).layers if layer.scheme]
    assert [(row.name.split(".")[-1], *row.scheme[:2]) for row in rows] == [("o_proj", 8, 32), ("down_proj", 3, 64)] * 2


def test_that_config_does_not_need_the_hqq_library():
    code = """
import sys
sys.modules["hqq"] = None
import hf_quant_ext
from transformers import AutoModelForCausalLM, HqqConfig
print(hf_quant_ext.summary(AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=HqqConfig(nbits=3))))
"""
    assert "3-bit, group 64, float zeros" in tiny.python(code, tiny.source())


def test_an_awq_head_is_ours_to_open_even_where_gptqmodel_is_installed(monkeypatch):
    """Stock transformers would give that model a random head."""
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "gptqmodel")
    config = {"quant_method": "awq", "bits": 4}
    assert not is_ours_to_open(config) and is_ours_to_open(config | {"lm_head": True})
