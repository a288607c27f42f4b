"""NVFP4 and MXFP4, against compressed-tensors, and experts that have layouts of their own."""

import copy
import json

import pytest
import torch
from transformers import CompressedTensorsConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
from hf_quant_ext import (
    CheckpointError,
    Fp4ExtConfig,
    Fp8ExtConfig,
    HqqExtConfig,
    convert,
    quantize,
    set_backend,
    summary,
)
from hf_quant_ext.algorithms.solve import round_to_nearest, solve
from hf_quant_ext.checkpoints.ownership import enabled
from hf_quant_ext.formats.fp4 import fp4_scheme
from hf_quant_kernels import NUMBER_FORMATS, dequantize

FORMATS = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
DATA = tiny.token_ids(10, 64)


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def in_stock(family, folder, copy_to, **options):
    """Without our key, so that the import leaves it alone."""
    tiny.needs("compressed_tensors")
    model = tiny.load(None, family, tiny.edited(folder, copy_to, lambda config: config.pop("hf_quant_ext")), **options)
    assert not tiny.schemes(model)
    return model


def test_values_round_and_encode_as_in_compressed_tensors():
    tiny.needs("compressed_tensors")
    from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

    number, values = NUMBER_FORMATS["nvfp4"], torch.cat([torch.arange(-8, 8, 0.125), torch.randn(999) * 3])
    found = number.nearest(values.clone(), 4)
    assert torch.equal(found, FP4_E2M1_DATA.cast_to_fp4(values.clone()))
    assert torch.equal(number.decode(number.encode(found)), found)


@pytest.mark.parametrize(("format", "share"), [("nvfp4", 0.9), ("mxfp4", 0.97)])
@pytest.mark.parametrize("size", [1e-4, 0.02, 300])
def test_the_search_beats_plain_rounding(format, share, size):
    weight, scheme = torch.randn(64, 256) * size, fp4_scheme(format)
    weight[0], weight[1] = 0, weight[1] * 0.01
    found = dequantize(solve(weight, scheme, torch.float16), torch.float32)
    assert (found - weight).norm() < share * (round_to_nearest(weight, scheme) - weight).norm()
    assert not found[0].any() and (found - weight)[1].norm() < 0.15 * weight[1].norm()


@FORMATS
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_it_saves_what_stock_transformers_runs_alike(format, family, tmp_path):
    model = tiny.load(Fp4ExtConfig(format, backend="reference", calibration_data=DATA), family, dtype=torch.bfloat16)
    again = tiny.reload(model, tmp_path / "saved", family)
    assert saved_config(tmp_path / "saved")["format"] == f"{format}-pack-quantized"
    assert {row.kernel for row in summary(again).layers if row.scheme} == {"cpu"}
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert tiny.share_lost(again, tiny.load(None, family)) < 0.25
    if (family, format) == ("mixtral", "nvfp4"):  # whose global scales it would leave out
        with pytest.raises(ValueError, match="open_with_import_hf_quant_ext"):
            CompressedTensorsConfig.from_dict(saved_config(tmp_path / "saved"))
        return
    stock = in_stock(family, tmp_path / "saved", tmp_path / "stock")  # which expands FP4 to bfloat16 only
    assert torch.equal(tiny.output(stock), tiny.output(model.dequantize()))


@FORMATS
def test_calibration_gains_and_quantize_agrees_with_a_load(format, tmp_path):
    folder, ids = tiny.reading_bytes("llama", tmp_path), torch.tensor([list(b"Some other words than those built in.")])
    plain = tiny.load(None, folder=folder)
    models = [tiny.load(Fp4ExtConfig(format, effort=x), folder=folder) for x in ("fast", "balanced", "best")]
    errors = [tiny.distance(model(ids).logits.detach(), plain(ids).logits.detach()) for model in models]
    assert max(errors[1:]) < 0.8 * errors[0]
    assert tiny.same_tensors(quantize(plain, Fp4ExtConfig(format)).state_dict(), models[1].state_dict())


@pytest.mark.parametrize("options", [{"effort": "fast"}, {"quantize_activations": True, "calibration_data": DATA}])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_what_servers_fuse_shares_its_global_scales(family, options, tmp_path):
    def enlarge(tensors):
        for key in [key for key in tensors if key.endswith(("k_proj.weight", "up_proj.weight", "w3.weight"))]:
            tensors[key] *= 9

    model = tiny.load(
        Fp4ExtConfig(**options), family, tiny.edited(tiny.source(family), tmp_path / "in", tensors=enlarge)
    )
    again, tensors = tiny.reload(model, tmp_path / "out", family), tiny.stored(tmp_path / "out")
    assert torch.equal(tiny.output(again), tiny.output(model))
    mlp = (
        ("mlp.gate_proj", "mlp.up_proj") if family == "llama" else [f"block_sparse_moe.experts.1.w{n}" for n in (1, 3)]
    )
    for names in (mlp, [f"self_attn.{x}_proj" for x in "qkv"]):
        for scale in ("weight_global_scale", "input_global_scale")[: len(options)]:
            assert len({float(tensors[f"model.layers.1.{name}.{scale}"]) for name in names}) == 1


def test_input_scales_suit_the_inputs_and_stock_rounds_with_them(tmp_path):
    model, peaks = tiny.load(Fp4ExtConfig(quantize_activations=True, calibration_data=DATA, backend="reference")), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: peaks.append(float(x[0].abs().max())))
    model(DATA)
    model.save_pretrained(tmp_path / "saved")
    # The largest input may meet FP4's largest value times FP8's.
    assert (
        448 * 6 / 4
        <= float(tiny.stored(tmp_path / "saved")["model.layers.1.mlp.down_proj.input_global_scale"]) * peaks[0]
        <= 448 * 6
    )
    stock = in_stock("llama", tmp_path / "saved", tmp_path / "stock", dtype=torch.bfloat16)
    assert 2 * tiny.error(copy.deepcopy(model).bfloat16(), model) < tiny.error(stock, model) < 0.05


def test_the_command_and_widths_that_do_not_fit(run, tmp_path):
    printed = run(
        "quantize", tiny.source(intermediate_size=80), tmp_path / "out", "--method", "mxfp4", "--quantize-activations"
    )
    assert "do not divide the width of model.layers.0.mlp.down_proj" in printed.err
    assert saved_config(tmp_path / "out")["config_groups"]["group_0"]["input_activations"]["dynamic"] is True
    assert (
        "does not go with --method nvfp4" in run("quantize", "x", "y", "--method", "nvfp4", "--nbits", 3, status=1).err
    )


def test_gpt_oss_in_mxfp4_is_its_publishers_format(tmp_path):
    with tiny.no_warnings():
        model = tiny.load(Fp4ExtConfig("mxfp4", backend="reference", effort="fast"), "gpt_oss", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "saved")
    tensors, name = tiny.stored(tmp_path / "saved"), "model.layers.1.mlp.experts.gate_up_proj"
    assert saved_config(tmp_path / "saved")["quant_method"] == "mxfp4"
    theirs = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
    assert torch.equal(theirs, model.get_submodule(name).dense())
    stock = in_stock("gpt_oss", tmp_path / "saved", tmp_path / "foreign")
    assert tiny.error(stock, model) < 0.01
    with enabled():
        ours = tiny.load(None, "gpt_oss", tmp_path / "foreign")
    assert len(tiny.schemes(ours)) == 4 and tiny.error(ours, model) < 0.02
    ours.save_pretrained(tmp_path / "again")
    assert tiny.same_tensors(tiny.stored(tmp_path / "again"), tensors)


def test_gpt_oss_is_saved_under_vllms_names(run, tmp_path):
    with tiny.no_warnings():
        model = tiny.load(HqqExtConfig(effort="fast"), "gpt_oss")
    again, tensors = tiny.reload(model, tmp_path / "saved", "gpt_oss"), tiny.stored(tmp_path / "saved")
    assert tiny.same_tensors(again.state_dict(), model.state_dict())
    prefix, experts = "model.layers.0.mlp.experts.", model.model.layers[0].mlp.experts
    ends = [f"{matrix}_{part}" for matrix in ("w13", "w2") for part in ("weight_packed", "weight_scale", "bias")]
    assert {key for key in tensors if key.startswith(prefix)} == {
        f"{prefix}{n}.{end}" for n in range(4) for end in ends
    }
    assert torch.equal(tensors[f"{prefix}2.w13_weight_packed"], experts.gate_up_proj.packed.codes[2])
    assert torch.equal(tensors[f"{prefix}2.w2_bias"], experts.down_proj_bias[2])
    facts = json.loads(run("inspect", tmp_path / "saved", "--json").out)
    assert facts["vllm"]["opens"] and not facts["transformers"]["opens"]
    with pytest.raises(CheckpointError, match=r"2\.w2_bias is missing"):
        tiny.load(
            None,
            "gpt_oss",
            tiny.edited(tmp_path / "saved", tmp_path / "bad", tensors=lambda x: x.pop(f"{prefix}2.w2_bias")),
        )


@pytest.mark.parametrize(
    "config", [HqqExtConfig(effort="fast"), Fp4ExtConfig(calibration_data=DATA), Fp8ExtConfig()], ids=lambda x: x.method
)
def test_llama_4s_experts_are_packed(config, tmp_path):
    plain, model = tiny.load(None, "llama4_text"), tiny.load(config, "llama4_text")
    assert sum(".experts." in name for name in tiny.schemes(model)) == 4
    assert not any("uncalibrated" in note for note in summary(model).notes)
    assert tiny.share_lost(model, plain) < 0.25
    again = tiny.reload(model, tmp_path, "llama4_text")
    assert torch.equal(tiny.output(again), tiny.output(model))
    assert "model.layers.0.feed_forward.experts.3.up_proj.weight_scale" in tiny.stored(tmp_path)
    if config.method != "fp8":
        set_backend(again, "reference")
        assert tiny.error(again, copy.deepcopy(again).dequantize()) < 1e-5


def test_gpt_oss_with_some_float_experts_keeps_names_that_vllm_matches(tmp_path):
    skip = {"effort": "fast", "modules_to_not_convert": "layers.0.mlp.experts"}
    tiny.load(HqqExtConfig(**skip), "gpt_oss").save_pretrained(tmp_path)
    assert "model.layers.0.mlp.experts.0.gate_proj" in saved_config(tmp_path)["ignore"]
    with pytest.warns(UserWarning, match="saved as hqq_ext"):
        tiny.load(Fp4ExtConfig("mxfp4", **skip), "gpt_oss")


def test_convert_does_not_ask_to_requantize_where_that_would_not_help(tmp_path):
    with pytest.raises(CheckpointError, match="Cannot convert: the mxfp4 format does not fit"):
        convert(tiny.DATA / "other_tools/gptq-sym", tmp_path, "mxfp4")
