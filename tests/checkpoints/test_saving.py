"""Our checkpoints, read by us and by stock transformers."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig, set_backend, summary
from hf_quant_ext.checkpoints.card import compatibility

DATA = tiny.token_ids(8, 32)
OPEN_WITHOUT_US = """
import sys, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

for folder in Path(sys.argv[1]).iterdir():
    try:
        model = AutoModelForCausalLM.from_pretrained(folder)
        logits = model(load_file(folder / "ours.safetensors")["ids"]).logits
        save_file({"logits": logits.detach().contiguous()}, folder / "stock.safetensors")
    except Exception as error:
        (folder / "error").write_text(repr(error))
assert "hf_quant_ext" not in sys.modules
"""
OPENS = {
    "default": ("llama", HqqExtConfig()),
    "3 bits": ("llama", HqqExtConfig(nbits=3, group_size=32)),
    "8 bits a row": ("llama", HqqExtConfig(nbits=8, group_size=None)),
    "mixed": ("llama", HqqExtConfig(overrides={"layers.1": {"nbits": 8}}, modules_to_not_convert=["down_proj"])),
    "calibrated": ("llama", HqqExtConfig(calibration_data=DATA)),
    "tied head": ("gemma", HqqExtConfig(lm_head_bits=8)),
    "mixtral": ("mixtral", HqqExtConfig()),
    "qwen2 moe": ("qwen2_moe", HqqExtConfig()),
    "w8a8": ("llama", W8A8ExtConfig()),
    "w8a8 static": ("llama", W8A8ExtConfig("static", "tensor", calibration_data=DATA)),
    "w8a8 head": ("llama", W8A8ExtConfig(lm_head_bits=8)),
    "fp8": ("llama", Fp8ExtConfig()),
    "fp8 static": ("llama", Fp8ExtConfig("static", "tensor", calibration_data=DATA)),
    "fp8 blocks": ("llama", Fp8ExtConfig(weight_granularity="block")),
    "fp8 cache": ("llama", Fp8ExtConfig(kv_cache_quant_targets=["k_proj", "v_proj"], calibration_data=DATA)),
    "fp8 moe": ("qwen3_moe", Fp8ExtConfig()),
}
RAISES = {
    "float zeros": ("llama", HqqExtConfig(zero_point="float")),
    "axis 0": ("llama", HqqExtConfig(axis=0, group_size=16)),
    "float zero moe": ("granitemoe", HqqExtConfig(zero_point="float")),
    "granite": ("granitemoe", HqqExtConfig()),
    "falcon": ("falcon", HqqExtConfig()),
    "gpt2": ("gpt2", HqqExtConfig()),
    "asymmetric moe": ("mixtral", HqqExtConfig(overrides={"experts": {"zero_point": "int"}})),
    "w8a8 moe": ("qwen3_moe", W8A8ExtConfig()),
}
CAUSES = {
    **dict.fromkeys(("float zeros", "axis 0", "float zero moe"), "ignore_mismatched_sizes"),
    **dict.fromkeys(("granite", "gpt2"), "open_with_import_hf_quant_ext"),
    **dict.fromkeys(("asymmetric moe", "w8a8 moe"), "automatic conversion of the weights"),
    "falcon": "has no attribute 'weight'",
}


@pytest.fixture(scope="module")
def opened_without_us(tmp_path_factory):
    tiny.needs("compressed_tensors")
    root = tmp_path_factory.mktemp("stock")
    for name, (family, config) in (OPENS | RAISES).items():
        wide = {"hidden_size": 128, "intermediate_size": 256} if name == "fp8 blocks" else {}
        model = tiny.load(
            config.from_dict(config.to_dict(), calibration_data=config.calibration_data, backend="reference"),
            family,
            tiny.source(family, **wide),
        )
        model.save_pretrained(root / name)
        save_file({"ids": tiny.token_ids(), "logits": tiny.output(model)}, root / name / "ours.safetensors")
    tiny.python(OPEN_WITHOUT_US, root)
    return root


def verdict(folder):
    return compatibility.stock_transformers(json.loads((folder / "config.json").read_text())["quantization_config"])


@pytest.mark.xdist_group("stock")
@pytest.mark.parametrize("name", OPENS)
def test_stock_transformers_opens_it_and_agrees(opened_without_us, name):
    folder = opened_without_us / name
    assert not (folder / "error").exists(), (folder / "error").read_text()
    ours, stock = (load_file(folder / f"{who}.safetensors")["logits"] for who in ("ours", "stock"))
    # Stock transformers rounds keys and values even without a cache, and runs FP8 experts on unrounded inputs.
    assert tiny.distance(stock, ours) < (0.03 if name in ("fp8 cache", "fp8 moe") else 0.005 if "8" in name else 1e-5)
    assert verdict(folder).opens


@pytest.mark.xdist_group("stock")
@pytest.mark.parametrize("name", RAISES)
def test_stock_transformers_raises_where_it_would_run_on_wrong_weights(opened_without_us, name):
    assert CAUSES[name] in (opened_without_us / name / "error").read_text()
    assert not verdict(opened_without_us / name).opens


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPENS | RAISES)
def test_we_reload_it_exactly(name, tmp_path):
    family, config = (OPENS | RAISES)[name]
    model = tiny.load(config, family)
    again = tiny.reload(model, tmp_path, family)
    assert torch.equal(tiny.output(again), tiny.output(model))
    assert tiny.same_tensors(again.state_dict(), model.state_dict())
    assert again.config.quantization_config.section() == model.config.quantization_config.section()
    assert type(again.hf_quantizer) is type(model.hf_quantizer)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("zero_point", ["int", "float"])
@pytest.mark.parametrize("nbits", [1, 2, 3, 4, 8])
def test_every_width_survives_a_layer_split_across_shards(nbits, zero_point, axis, tmp_path):
    model = tiny.load(HqqExtConfig(nbits, 32, axis, zero_point), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    layers = [
        {file for key, file in places.items() if key.startswith(f"{name}.weight")} for name in tiny.schemes(model)
    ]
    assert max(map(len, layers)) > 1
    assert torch.equal(tiny.output(tiny.load(folder=tmp_path)), tiny.output(model))


def test_a_new_process_gets_the_same_logits_whichever_import_comes_first(tmp_path):
    model = tiny.load(HqqExtConfig(zero_point="float"))
    model.save_pretrained(tmp_path)
    imports = ["import hf_quant_ext", "from transformers import AutoModelForCausalLM, LlamaForCausalLM"]
    run = "import sys, torch; model = AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    run += "; print(model(torch.tensor([[5, 6]])).logits.tolist())"
    for order in (imports, imports[::-1]):
        assert (
            json.loads(tiny.python("\n".join([*order, run]), tmp_path)) == model(torch.tensor([[5, 6]])).logits.tolist()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("data", [None, DATA])
def test_every_backend_saves_the_same_bytes(data, tmp_path):
    files = set()
    for backend in ("reference", "cpu", "triton"):
        model = tiny.load(HqqExtConfig(backend=backend, calibration_data=data))
        tiny.output(model.to("cuda") if backend == "triton" and torch.cuda.is_available() else model)
        model.save_pretrained(tmp_path / backend)
        files.add(tuple((tmp_path / backend / name).read_bytes() for name in ("model.safetensors", "config.json")))
    assert len(files) == 1


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_the_backend_is_chosen_at_run_time(tmp_path):
    def kernels(model):
        return {layer.kernel for layer in summary(model).layers if layer.scheme}

    model = tiny.reload(tiny.load(HqqExtConfig(backend="reference")), tmp_path)
    assert kernels(model) == {"cpu"}
    fast = tiny.output(model)
    set_backend(model, "reference")
    assert kernels(model) == {"reference"} and 0 < tiny.distance(fast, tiny.output(model)) < 0.01
    assert kernels(tiny.load(HqqExtConfig(backend="reference"), folder=tmp_path)) == {"reference"}


def test_the_state_dict_holds_ordinary_tensors():
    model = tiny.load(HqqExtConfig(), "mixtral")
    state = model.state_dict()
    assert state.keys() == dict(model.named_parameters()).keys()
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    empty = copy.deepcopy(model).to("meta")
    empty.load_state_dict(state, strict=True, assign=True)
    empty.model.rotary_emb = model.model.rotary_emb  # its buffers are not in the state dict
    assert torch.equal(tiny.output(empty), tiny.output(model))


def test_a_tied_embedding_is_stored_once_and_untying_is_recorded(tmp_path):
    again = tiny.reload(tiny.load(HqqExtConfig(), "gemma"), tmp_path, "gemma")
    assert not [key for key in tiny.stored(tmp_path) if "lm_head" in key]
    assert again.lm_head.weight is again.model.embed_tokens.weight
    model = tiny.load(HqqExtConfig(lm_head_bits=8), "gemma")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["tie_word_embeddings"] is False and config["quantization_config"]["hf_quant_ext"]["shared_embedding"]
    assert model.config.tie_word_embeddings


def test_a_reload_in_another_dtype(tmp_path):
    model = tiny.load(HqqExtConfig(lm_head_bits=8), "gemma", dtype=torch.bfloat16)
    wide = tiny.reload(model, tmp_path, "gemma", dtype=torch.float32)
    assert wide.dtype == wide(tiny.token_ids()).logits.dtype == torch.float32
    assert tiny.distance(tiny.output(wide), tiny.output(model)) < 0.03


def test_saving_over_the_folder_that_a_model_came_from(tmp_path):
    model = tiny.reload(tiny.load(HqqExtConfig()), tmp_path)
    expected = tiny.output(model)
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path)), expected)
    assert torch.equal(tiny.output(model), expected)


def test_saving_a_part_of_a_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="part of a quantized model"):
        tiny.load(HqqExtConfig()).model.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", AwqExtConfig(group_size=64, calibration_data=DATA)),
        ("gemma", HqqExtConfig(lm_head_bits=8)),
        ("mixtral", HqqExtConfig()),
        ("mixtral", HqqExtConfig(zero_point="float")),
    ],
)
def test_a_save_is_right_without_our_wrapper(family, config, tmp_path):
    model = tiny.load(config, family)
    expected = tiny.output(model)
    for name in ("first", "second"):
        type(model).save_pretrained.__wrapped__(model, tmp_path / name)
    model.save_pretrained(tmp_path / "wrapped")
    (tmp_path / "wrapped/README.md").unlink()
    assert (
        tiny.contents(tmp_path / "first") == tiny.contents(tmp_path / "second") == tiny.contents(tmp_path / "wrapped")
    )
    assert torch.equal(tiny.output(tiny.load(None, family, tmp_path / "first")), expected)
    assert torch.equal(tiny.output(model), expected) and model.config.tie_word_embeddings == (family == "gemma")
    assert not json.loads((tmp_path / "first/config.json").read_text())["tie_word_embeddings"]
