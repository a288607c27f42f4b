"""GPTQ's and AutoRound's variants, activation order in every format that has it, and NF4."""

import importlib.util
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig

import tiny
from hf_quant_ext import CheckpointError, HqqExtConfig, convert, set_backend, summary
from hf_quant_ext.checkpoints.ownership import enabled
from hf_quant_ext.formats import reader_for
from hf_quant_kernels import dequantize
from tiny import edited

OTHERS = tiny.DATA / "other_tools"
DOWN = "model.layers.0.mlp.down_proj"


def words(codes, bits, less=0):
    """Each column as one long number, cut into words. `less` is taken from each word."""
    numbers = [sum(code << bits * at for at, code in enumerate(column)) for column in codes.T.tolist()]
    rows = [[((x >> 32 * at) - less) % 2**32 for x in numbers] for at in range(len(codes) * bits // 32)]
    return torch.tensor(rows).to(torch.uint32).view(torch.int32)


def gptq_layer(shape, bits, size, zeros_less=None, symmetric=False, reordered=False):
    """A random layer's tensors, and its values."""
    rows, columns = shape
    index = torch.arange(columns) // size
    index = index[torch.randperm(columns)] if reordered else index
    codes, zeros = torch.randint(1 << bits, (columns, rows)), torch.randint(1 << bits, (-(-columns // size), rows))
    zeros = torch.full_like(zeros, 1 << (bits - 1)) if symmetric else zeros
    scales = ((torch.rand(zeros.shape) + 0.5) / 2**bits / 8).half()
    stored = (zeros - 1) % 2**bits if zeros_less == "each" else zeros
    less = sum(1 << at for at in range(0, 32, bits)) if zeros_less == "words" else 0
    tensors = {
        "qweight": words(codes, bits),
        "qzeros": words(stored.T, bits, less).T,
        "scales": scales,
        "g_idx": index.int(),
    }
    return tensors, ((codes - zeros[index]) * scales[index].float()).T


def decoded(config, tensors, shape, name="layer"):
    reader, tensors = reader_for(config), {f"{name}.{key}": value for key, value in tensors.items()}
    scheme, _ = reader.examine(f"{name}.weight", [name], ["Linear"], shape, tensors.get)
    assert reader.shape(f"{name}.weight", tensors) == shape
    return dequantize(reader.decode(f"{name}.weight", tensors, scheme, shape), torch.float32)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("config", "zeros_less"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, None),
        ({"quant_method": "gptq"}, "each"),
        ({"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:7.7.0"]}}, "words"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, "each"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:gptq"}, "each"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel"}, None),
    ],
)
def test_every_width_and_version_with_zeros_of_zero(config, zeros_less, bits):
    draw, zeros_less = random.Random(bits), "each" if zeros_less and bits == 3 else zeros_less
    for _ in range(6):
        shape, size = (32 * draw.randint(1, 2), 64 * draw.randint(1, 2)), draw.choice([16, 32, -1])
        symmetric, reordered = draw.random() < 0.3, config["quant_method"] == "gptq" and draw.random() < 0.6
        tensors, expected = gptq_layer(shape, bits, shape[1] if size < 0 else size, zeros_less, symmetric, reordered)
        settings = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": reordered}
        assert torch.equal(decoded(config | settings, tensors, shape), expected)


@pytest.mark.parametrize("reordered", [False, True])
def test_the_last_group_may_be_short(reordered):
    tensors, values = gptq_layer((32, 160), 4, 64, "each", reordered=reordered)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": reordered}
    assert torch.equal(decoded(config, tensors, (32, 160)), values)


def test_a_layer_may_have_settings_of_its_own():
    usual, own = {"bits": 4, "group_size": 32, "sym": False}, {"bits": 8, "group_size": 16}
    dynamic = {"quant_method": "gptq", "dynamic": {r"-:.*\.1\.": {}, "up": {"bits": 2}, r"+:.*\.up": own, ".*up": {}}}
    extra = {"quant_method": "auto-round", "extra_config": {"layers.0.up": own, r".*\.1\..*": {"bits": 16}}}
    for config in (usual | dynamic, usual | extra):
        for name, bits, size in (("layers.0.up", 8, 16), ("layers.0.down", 4, 32)):
            tensors, expected = gptq_layer((32, 64), bits, size, "each")
            assert torch.equal(decoded(config, tensors, (32, 64), name), expected)
        with pytest.raises(CheckpointError, match="does not quantize it"):
            decoded(config, tensors, (32, 64), "layers.1.up")


def test_auto_round_in_awqs_packing(tmp_path):
    def rename(config):
        size = config["group_size"]
        config.clear()
        config.update(
            quant_method="auto-round", packing_format="auto_round:auto_awq", bits=4, group_size=size, sym=False
        )

    found, expected = (tiny.load(folder=x) for x in (edited(OTHERS / "autoawq", tmp_path, rename), OTHERS / "autoawq"))
    assert tiny.same_tensors(found.state_dict(), expected.state_dict())


def setting(key, at, value):
    return lambda tensors: tensors[key].__setitem__(at, value)


@pytest.mark.parametrize(
    ("name", "config", "tensors", "cause"),
    [
        ("gptq-actorder", None, setting(f"{DOWN}.g_idx", 5, 4), "g_idx must name each group from 0 to 3"),
        ("gptq-actorder", None, setting(f"{DOWN}.g_idx", 5, -1), "g_idx must name each group"),
        ("gptq-sym", None, setting(f"{DOWN}.g_idx", 5, 1), "exactly 64 times"),
        ("gptq-actorder", None, lambda x: x.pop(f"{DOWN}.g_idx"), "lacks .*g_idx"),
        ("gptq-actorder", lambda x: x.update(desc_act=False), None, "does not say so"),
        ("gptq-sym", lambda x: x.update(checkpoint_format="gptq_v2"), None, "zeros other than 8"),
        ("gptq-sym", lambda x: x.update(bits=8), None, "qweight has the shape"),
        ("gptq-sym", lambda x: x.update(checkpoint_format="marlin"), None, "layout 'marlin'"),
        ("gptq-sym", lambda x: x.update(rotation="hadamard"), None, "rotation"),
        ("auto-round", lambda x: x.update(data_type="mx_fp"), None, "mx_fp"),
        ("ct-mxfp4", None, setting(f"{DOWN}.weight_scale", (0, 0), 255), "block scales of .* hold NaN"),
        ("ct-nvfp4a16", None, setting(f"{DOWN}.weight_scale", (0, 0), -1.0), "NaN or negative"),
        ("ct-nvfp4a16", None, setting(f"{DOWN}.weight_global_scale", 0, 0), "must be a positive number"),
        ("modelopt-nvfp4", None, lambda x: x.pop(f"{DOWN}.weight_scale_2"), "lacks .*weight_scale_2"),
        ("modelopt-nvfp4", lambda x: x.update(quant_algo="W4A8_AWQ"), None, "W4A8_AWQ"),
        ("modelopt-fp8", None, lambda x: x.update({f"{DOWN}.pre_quant_scale": torch.ones(256)}), "scaled first"),
    ],
)
def test_damage_is_named(name, config, tensors, cause, tmp_path):
    with enabled(), pytest.raises(CheckpointError, match=cause):
        tiny.load(folder=edited(OTHERS / name, tmp_path, config, tensors))


def test_a_saved_order_is_checked_too(tmp_path):
    tiny.load(folder=OTHERS / "gptq-actorder").save_pretrained(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="does not name each input once"):
        tiny.load(folder=edited(tmp_path / "saved", tmp_path / "bad", tensors=setting(f"{DOWN}.weight_order", 0, 999)))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_compressed_tensors_in_activation_order_runs_packed(family, tmp_path):
    """Shuffling a layer's columns with its `g_idx` leaves each weight with the scale that it had."""
    model, orders = tiny.load(HqqExtConfig(8, 32, effort="fast"), family), {}
    model.save_pretrained(tmp_path / "saved")
    plain = model.dequantize()
    plain.save_pretrained(tmp_path / "plain")

    def shuffle(tensors):
        for key in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
            codes = tensors[f"{key}_packed"].view(torch.uint8)
            order = orders.setdefault(key.replace("w3", "w1"), torch.randperm(codes.shape[1]))
            tensors[f"{key}_packed"], tensors[f"{key}_g_idx"] = codes[:, order].view(torch.int32), order.int() // 32

    def reorder(config):
        del config["hf_quant_ext"]
        for group in config["config_groups"].values():
            group["weights"]["actorder"] = "group"

    def shuffle_floats(tensors):
        tensors.update({key: x[:, orders[k]] for key, x in tensors.items() if (k := key.replace("w3", "w1")) in orders})

    found = tiny.load(None, family, edited(tmp_path / "saved", tmp_path / "shuffled", reorder, shuffle))
    expected = tiny.load(None, family, edited(tmp_path / "plain", tmp_path / "expected", tensors=shuffle_floats))
    assert {(row.kernel, row.scheme.reordered) for row in summary(found).layers if row.scheme} == {("cpu", True)}
    assert tiny.share_lost(found, expected) < 0.03
    ids = tiny.token_ids()
    assert torch.equal(found.generate(ids, max_new_tokens=5), expected.generate(ids, max_new_tokens=5))
    set_backend(found, "reference")
    inputs = [x.get_input_embeddings()(ids).detach().requires_grad_() for x in (found, expected)]
    for model, x in zip((found, expected), inputs, strict=True):
        model(inputs_embeds=x).logits.square().sum().backward()
    assert tiny.distance(inputs[0].grad, inputs[1].grad) < 1e-4


@pytest.mark.parametrize("name", ["gptq-sym", "auto-round", "modelopt-fp8", "modelopt-nvfp4", "ct-mxfp4"])
def test_inspect_knows_it_and_convert_keeps_its_weights(name, run, tmp_path):
    facts = json.loads(run("inspect", OTHERS / name, "--json").out)
    assert sum(map(len, facts["schemes"].values())) == 14 and facts["vllm"]["opens"]
    assert not convert(OTHERS / name, tmp_path).changed_layers
    expected, model = load_file(OTHERS / name / "expected.safetensors"), tiny.load(folder=tmp_path, dtype=torch.float32)
    assert tiny.distance(model.dequantize()(expected["input_ids"]).logits.detach(), expected["logits"]) < 2e-3


def test_activation_order_converts_only_by_rounding_again(run, tmp_path):
    assert "activation order" in json.loads(run("inspect", OTHERS / "gptq-actorder", "--json").out)["vllm"]["note"]
    with pytest.raises(CheckpointError, match=r"cannot hold .*activation order"):
        convert(OTHERS / "gptq-actorder", tmp_path)
    assert 0.03 < convert(OTHERS / "gptq-actorder", tmp_path, requantize=True).added_error < 0.12


def test_the_commands_read_modelopts_side_file(tmp_path):
    folder = edited(OTHERS / "modelopt-nvfp4", tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    convert(folder, tmp_path / "found"), convert(OTHERS / "modelopt-nvfp4", tmp_path / "expected")
    assert tiny.same_tensors(tiny.stored(tmp_path / "found"), tiny.stored(tmp_path / "expected"))


@pytest.mark.parametrize("name", ["model", "gptq_model-4bit-32g"])
def test_the_commands_read_autogptqs_folders(name, run, tmp_path):
    folder = edited(OTHERS / "gptq-sym", tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    settings = {key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").rename(folder / f"{name}.safetensors")
    run("inspect", folder)
    convert(folder, tmp_path / "found"), convert(OTHERS / "gptq-sym", tmp_path / "expected")
    assert tiny.same_tensors(
        *(tiny.load(HqqExtConfig(), folder=tmp_path / x).state_dict() for x in ("found", "expected"))
    )
    shutil.copy(folder / "quantize_config.json", edited(tiny.source(), tmp_path / "float"))
    run("quantize", tmp_path / "float", tmp_path / "out")


def test_auto_rounds_config_still_takes_a_gptq_checkpoint_there(monkeypatch):
    from transformers import AutoRoundConfig
    from transformers.quantizers import AutoHfQuantizer

    stored, find = (
        json.loads((OTHERS / "gptq-sym/config.json").read_text())["quantization_config"],
        importlib.util.find_spec,
    )
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name == "auto_round" or find(name, *more))
    stored = {key: stored[key] for key in ("quant_method", "bits", "group_size", "sym")}  # as AutoGPTQ wrote it
    with pytest.warns(UserWarning, match="You passed"):
        assert type(AutoHfQuantizer.merge_quantization_configs(stored, AutoRoundConfig())) is AutoRoundConfig


def test_the_import_leaves_a_load_to_its_own_library_where_that_is_installed(monkeypatch):
    from transformers.quantizers import AutoQuantizationConfig

    def opener(name):
        config = json.loads((OTHERS / name / "config.json").read_text())["quantization_config"]
        return type(AutoQuantizationConfig.from_dict(config)).__module__.split(".")[0]

    names, find = ("gptq-sym", "auto-round", "modelopt-fp8"), importlib.util.find_spec
    assert set(map(opener, names)) == {"hf_quant_ext"}
    installed = ("optimum", "gptqmodel", "auto_round")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name in installed or find(name, *more))
    assert list(map(opener, names)) == ["transformers", "transformers", "hf_quant_ext"]


@pytest.mark.parametrize(("nested", "storage"), [(False, "uint8"), (True, "uint8"), (False, "bfloat16")])
def test_nf4_converts_and_is_otherwise_left_to_bitsandbytes(nested, storage, tmp_path):
    tiny.needs("bitsandbytes")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested, bnb_4bit_quant_storage=storage
    )
    tiny.load(config, folder=tiny.source(intermediate_size=96), device_map="cpu").save_pretrained(tmp_path / "nf4")
    with enabled():
        theirs = tiny.load(folder=tmp_path / "nf4", device_map="cpu")
    assert type(theirs.hf_quantizer).__module__.startswith("transformers")
    assert not convert(tmp_path / "nf4", tmp_path / "same", "hqq_ext").changed_layers
    found = tiny.load(HqqExtConfig(backend="reference"), folder=tmp_path / "same").dequantize().state_dict()
    torch.testing.assert_close(found, theirs.dequantize().state_dict(), rtol=1e-5, atol=1e-8)
    with pytest.raises(CheckpointError, match=r"cannot hold .*nf4"):
        convert(tmp_path / "nf4", tmp_path / "out")
    assert 0.02 < convert(tmp_path / "nf4", tmp_path / "out", requantize=True).added_error < 0.1


@pytest.mark.parametrize(("settings", "kind"), [({"load_in_8bit": True}, "int8"), ({"load_in_4bit": True}, "fp4")])
def test_other_bitsandbytes_formats_are_named_with_the_way_out(settings, kind, run, tmp_path):
    settings = settings | {"quant_method": "bitsandbytes"}
    source = tiny.edited(tiny.source(), tmp_path / "in", lambda config: config.update(settings))
    said = run("convert", source, tmp_path / "out", status=1).err
    assert f"bitsandbytes' {kind}" in said and "Quantize its base model" in said
