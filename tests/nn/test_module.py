"""A quantized model behaves like any other module."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training

import tiny
from hf_quant_ext import Fp4ExtConfig, Fp8ExtConfig, HqqExtConfig, TrellisExtConfig, W8A8ExtConfig, summary

GPU = torch.cuda.is_available()
KINDS = [
    ("llama", HqqExtConfig()),
    ("gemma", HqqExtConfig(lm_head_bits=8)),
    ("mixtral", HqqExtConfig()),
    ("gpt2", W8A8ExtConfig()),
    ("llama4_text", Fp4ExtConfig()),
    ("gpt_neox", TrellisExtConfig()),
]
each_kind = pytest.mark.parametrize(("family", "config"), KINDS, ids=[family for family, _ in KINDS])


@each_kind
def test_generating_leaves_the_weights_packed(family, config):
    def tensor_bytes(model):
        loose = [
            value for module in model.modules() for value in vars(module).values() if isinstance(value, torch.Tensor)
        ]
        return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *loose))

    model = tiny.load(config, family)
    before = tensor_bytes(model)
    assert model.generate(tiny.token_ids(), min_new_tokens=4, max_new_tokens=4).shape == (2, 16)
    assert tensor_bytes(model) == before == model.get_memory_footprint()


@each_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_equal_and_independent(family, config, duplicate, tmp_path):
    model = tiny.load(config, family)
    expected, twin = tiny.output(model), duplicate(model)
    assert twin.get_memory_footprint() == model.get_memory_footprint()
    assert torch.equal(tiny.output(tiny.reload(twin, tmp_path, family)), expected)
    for name, parameter in twin.named_parameters():
        if name.endswith("weight_packed"):
            parameter.data.zero_()
    assert not torch.equal(tiny.output(twin), expected)
    assert torch.equal(tiny.output(model), expected)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_to_another_dtype_and_device(family, config, dtype, tmp_path):
    model = tiny.load(config, family)
    expected = tiny.output(model)
    model.to("cuda" if GPU else "cpu", dtype).to("cpu")
    assert model(tiny.token_ids()).logits.dtype == dtype
    assert tiny.distance(tiny.output(model), expected) < 0.05
    assert tiny.reload(model, tmp_path, family).dtype == dtype
    assert {parameter.device.type for parameter in model.to("meta").parameters()} == {"meta"}


@torch.no_grad()
def test_a_layer_that_has_run_follows_changes_to_its_tensors_and_backend():
    layer, x = tiny.load(HqqExtConfig()).model.layers[0].mlp.up_proj, torch.randn(2, 64)
    first = layer(x)
    assert torch.equal(layer(x), first) and torch.equal(layer(x.T.contiguous().T), first)
    twin, bias = copy.deepcopy(layer), layer.bias.clone()
    layer.weight_scale.data = layer.weight_scale.data * 2
    layer.bias.zero_()
    for _ in range(2):
        torch.testing.assert_close(layer(x), 2 * (first - bias))
        assert torch.equal(twin(x), first)
    layer.backend = "reference"
    assert torch.equal(layer(x), torch.nn.functional.linear(x, layer.dense(), layer.bias))


def test_autocast():
    model = tiny.load(HqqExtConfig())
    with torch.autocast("cpu", torch.bfloat16):
        assert model.model.layers[0].mlp.up_proj(torch.randn(2, 64)).dtype == torch.bfloat16


@each_kind
def test_dequantize_gives_a_plain_float_model(family, config, tmp_path):
    model = tiny.load(config, family)
    expected, bits = tiny.output(model), min(scheme.bits for scheme in tiny.schemes(model).values())
    model = model.dequantize().half()
    model.save_pretrained(tmp_path)
    lines = (tmp_path / "config.json").read_text().splitlines()
    assert [line.strip() for line in lines if "quant" in line] == [f'"hf_quant_ext_dequantized": {bits},']
    assert tiny.stored(tmp_path).keys() == tiny.stored(tiny.source(family)).keys()
    assert not [module for module in model.modules() if "hf_quant_ext" in type(module).__module__]
    assert tiny.distance(tiny.output(tiny.load(None, family, tmp_path)), expected) < 0.03


def test_code_that_reads_weight_sees_the_float_matrix():
    model = tiny.load(HqqExtConfig(backend="reference"), "t5", dtype=torch.bfloat16)
    assert model.generate(tiny.token_ids(), min_new_tokens=3, max_new_tokens=3).shape == (2, 4)
    layer, x = model.encoder.block[0].layer[1].DenseReluDense.wo, torch.randn(3, 128).bfloat16()
    assert (layer.weight.dtype, layer.weight.shape, layer.weight.device.type) == (torch.bfloat16, (64, 128), "cpu")
    assert torch.equal(torch.nn.functional.linear(x, layer.weight), layer(x))
    assert layer.weight.T[5].tolist() == layer.weight.float().numpy()[:, 5].tolist()
    assert hasattr(layer, "weight_packed")


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.zero_(),
        lambda layer: layer.weight[:].T.mul_(0),
        lambda layer: setattr(layer.weight, "data", torch.zeros(128, 64)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.zeros(128, 64))),
        lambda layer: torch.mul(layer.weight, 0, out=layer.weight),
    ],
)
def test_a_write_to_weight_is_never_lost(write):
    layer = tiny.load(HqqExtConfig()).model.layers[0].mlp.up_proj
    with pytest.warns(UserWarning, match="now floating point"):
        write(layer)
    assert torch.equal(layer(torch.randn(64)), layer.bias)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("saved", [False, True])
def test_a_layer_on_disk(family, saved, tmp_path):
    config = HqqExtConfig(effort="fast")
    model = tiny.load(config, family)
    model.save_pretrained(tmp_path / "whole")
    places = {
        name: "cpu" for name in ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    }
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offload"}
    offloaded = tiny.load(None if saved else config, family, tmp_path / "whole" if saved else None, **options)
    for _ in range(2):
        assert torch.equal(tiny.output(offloaded), tiny.output(model))
    assert offloaded.model.layers[1].self_attn.q_proj.weight_packed.is_meta
    offloaded.save_pretrained(tmp_path / "again")
    assert tiny.same_tensors(tiny.stored(tmp_path / "again"), tiny.stored(tmp_path / "whole"))


def test_an_automatic_device_map_counts_packed_sizes():
    room = int(1.6 * tiny.load(HqqExtConfig()).get_memory_footprint())
    assert room < tiny.load().get_memory_footprint()
    model = tiny.load(HqqExtConfig(), device_map="auto", max_memory={"cpu": room})
    assert not any(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(
    ("family", "config"),
    [*KINDS[:3], KINDS[5], ("llama", Fp8ExtConfig()), ("llama", Fp4ExtConfig(rotate=True)), ("llama", Fp4ExtConfig())],
)
def test_compile_has_no_graph_break(family, config):
    from transformers import StaticCache

    model = tiny.load(config, family)
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    caches = [StaticCache(model.config, max_cache_len=32) for _ in range(2)]
    with torch.no_grad():
        for cache in caches:
            model(tiny.token_ids(1, 2), past_key_values=cache)
        for length in (5, 9, 1):
            ids = tiny.token_ids(1, length)
            found, expected = compiled(ids, past_key_values=caches[0]), model(ids, past_key_values=caches[1])
            torch.testing.assert_close(found.logits, expected.logits)


def test_inductor_compiles_a_layer():
    layer, x = tiny.load(HqqExtConfig()).model.layers[0].mlp, torch.randn(3, 64)
    with torch.no_grad():
        assert tiny.distance(torch.compile(layer, fullgraph=True)(x), layer(x)) < 1e-3


def adapted(model, **options):
    model = get_peft_model(model, LoraConfig(r=4, **{"target_modules": ["q_proj", "down_proj"]} | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.2)
    return model


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_lora_gradients_match_those_of_the_dequantized_model(backend, family):
    device, gradients = "cuda" if GPU and backend == "triton" else "cpu", []
    for change in (lambda model: model, lambda model: model.dequantize()):
        torch.manual_seed(0)
        model = adapted(change(tiny.load(HqqExtConfig(backend=backend), family)), target_modules=["q_proj"]).to(device)
        model(tiny.token_ids().to(device), labels=tiny.token_ids().to(device)).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert tiny.distance(*gradients) < 0.05


def test_lora_trains_with_checkpointing_and_its_adapter_reloads(tmp_path):
    model = adapted(prepare_model_for_kbit_training(tiny.load(HqqExtConfig())), target_modules="all-linear").train()
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2), []
    for _ in range(8):
        losses.append(model(tiny.token_ids(), labels=tiny.token_ids()).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.3
    model.eval().save_pretrained(tmp_path / "adapter")
    base = tiny.reload(tiny.load(HqqExtConfig()), tmp_path / "base")
    assert torch.equal(
        tiny.output(PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter")), tiny.output(model)
    )
    base.load_adapter(tmp_path / "adapter")
    assert torch.equal(tiny.output(base), tiny.output(model))
    base.save_pretrained(tmp_path / "only adapter")
    assert (tmp_path / "only adapter" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("family", "options", "safe"),
    [
        ("llama", {}, False),
        ("llama", {"use_dora": True}, True),
        ("llama", {"target_modules": "all-linear"}, True),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, False),
    ],
)
def test_a_merge_keeps_the_fine_tune(family, options, safe, tmp_path):
    base = tiny.load(HqqExtConfig(backend="reference"), family)
    untuned, model = tiny.output(base), adapted(base, **options).eval()
    tuned = tiny.output(model)
    assert any(layer.scheme for layer in summary(model).layers)
    with pytest.warns(UserWarning, match="now floating point"):
        merged = model.merge_and_unload(safe_merge=safe)
    assert tiny.distance(tiny.output(merged), tuned) < 1e-4 < 0.02 < tiny.distance(untuned, tuned)
    assert tiny.distance(tiny.output(tiny.reload(merged, tmp_path, family)), tuned) < 0.01
