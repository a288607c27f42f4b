"""Replayed blocks against the same blocks as transformers wrote them."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import tiny
from decoding import REPLAYED, as_written, block, decode, note, sharp
from hf_quant_ext import (
    Fp4ExtConfig,
    Fp8Cache,
    Fp8ExtConfig,
    HqqExtConfig,
    TrellisExtConfig,
    W8A8ExtConfig,
    set_backend,
    summary,
)
from hf_quant_kernels.replay.assembler import Assembler

pytestmark = pytest.mark.usefixtures("no_gradients")
FAMILIES = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "phi", "phi3", "olmo2", "cohere", "starcoder2"),
    *("gpt2", "gpt_neox", "opt", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "olmoe"),
]


def agrees(model, tolerance=0.01, **options):
    return tiny.distance(decode(model, **options), decode(as_written(model), **options)) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    model = sharp(family=family)
    for padded in (False, True):
        assert agrees(model, padded=padded)
        assert note(model) == REPLAYED


@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen2_5_vl"])
def test_models_that_see(family):
    model = tiny.load(HqqExtConfig(), family)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (m.generate(**tiny.inputs(model), **options).logits[1] for m in (model, as_written(model)))
    assert tiny.distance(found, expected) < 0.01
    assert note(model) == REPLAYED


@pytest.mark.parametrize(
    ("config", "family", "dtype", "tolerance"),
    [
        (HqqExtConfig(), "llama", torch.bfloat16, 0.05),
        (HqqExtConfig(nbits=3, zero_point="float"), "gpt2", torch.float16, 0.03),
        (HqqExtConfig(overrides={"k_proj": {"nbits": 8}, "up_proj": {"group_size": 32}}), "llama", torch.float32, 0.01),
        (HqqExtConfig(modules_to_not_convert=["v_proj", "down_proj"]), "llama", torch.float32, 0.01),
        (W8A8ExtConfig(), "llama", torch.float32, 0.02),
        (
            W8A8ExtConfig(activation_scheme="static", calibration_data=tiny.token_ids(8, 64)),
            "mixtral",
            torch.float32,
            0.02,
        ),
        (
            W8A8ExtConfig(activation_scheme="static", calibration_data=tiny.token_ids(8, 64)),
            "llama",
            torch.float16,
            0.08,
        ),
        (Fp8ExtConfig(), "llama", torch.float32, 0.02),
        (
            Fp4ExtConfig(quantize_activations=True, calibration_data=tiny.token_ids(8, 64)),
            "mixtral",
            torch.float32,
            0.02,
        ),
        (Fp4ExtConfig("mxfp4"), "llama", torch.float32, 0.02),
        (HqqExtConfig(rotate=True, overrides={"k_proj": {"rotate": False}}), "llama", torch.float32, 0.01),
        (W8A8ExtConfig(rotate=True), "gpt2", torch.float32, 0.02),
        (TrellisExtConfig(), "llama", torch.bfloat16, 0.05),
        (TrellisExtConfig(4, effort="fast"), "llama", torch.float32, 0.01),  # siblings then scale in their own ways
        (TrellisExtConfig(2), "mixtral", torch.float32, 0.01),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_schemes_and_dtypes(config, family, dtype, tolerance):
    model = sharp(config, family, dtype)
    assert agrees(model, tolerance)
    assert note(model) == REPLAYED


def test_siblings_stop_sharing_a_transform_that_is_edited_in_place():
    model = sharp(TrellisExtConfig(), num_key_value_heads=4)
    before = decode(model)
    block(model).mlp.up_proj.weight_column_scale.neg_()
    assert agrees(model, 1e-3) and note(model) == REPLAYED and tiny.distance(decode(model), before) > 0.1


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 7})])
@pytest.mark.parametrize("static", [False, True])
def test_long_runs_leave_the_cache_as_transformers_would(family, changes, static):
    model = sharp(family=family, **changes)
    caches = [StaticCache(model.config, 300) if static else DynamicCache(config=model.config) for _ in range(2)]
    found, expected = (decode(m, c, 140, padded=True) for m, c in zip((model, as_written(model)), caches, strict=True))
    assert tiny.distance(found, expected) < 0.01 and note(model) == REPLAYED
    assert caches[0].get_seq_length() == caches[1].get_seq_length() == 145
    for ours, theirs in zip(caches[0].layers, caches[1].layers, strict=True):
        assert tiny.distance(ours.keys, theirs.keys) < 0.01 and tiny.distance(ours.values, theirs.values) < 0.01
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
        assert save({"keys": ours.keys})  # which refuses a view


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_cache_can_be_copied_and_cropped(duplicate):
    model = sharp()
    cache, token = DynamicCache(config=model.config), tiny.token_ids(2, 1, seed=1)
    first = decode(model, cache)
    twin = duplicate(cache)
    expected = model(token, past_key_values=cache).logits
    assert (cache.get_seq_length(), twin.get_seq_length()) == (10, 9)
    kept = cache.layers[0].keys
    before = kept.clone()
    cache.crop(-1)
    model(token + 1, past_key_values=cache)
    assert torch.equal(kept, before)
    cache.crop(-1)
    assert all(torch.equal(model(token, past_key_values=each).logits, expected) for each in (cache, twin))
    assert torch.equal(decode(model, DynamicCache()), first)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 2}, {"output_hidden_states": True}])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_ways_to_generate(options, mode):
    model = sharp()
    with mode():
        for prompt in (tiny.token_ids(1, 1), tiny.token_ids(1, 6)):
            found, expected = (m.generate(prompt, max_new_tokens=6, **options) for m in (model, as_written(model)))
            assert torch.equal(found, expected)
    assert agrees(model) and note(model) == REPLAYED


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 6, "head_dim": 24})])
def test_a_float8_cache_grows_in_place(family, changes):
    model = sharp(HqqExtConfig(8, 32, effort="fast", kv_cache_quant_targets=["k_proj", "v_proj"]), family, **changes)
    plain, ours, theirs = as_written(model), Fp8Cache(model), Fp8Cache(model)
    assert tiny.distance(decode(model, ours, padded=True), decode(plain, theirs, padded=True)) < 0.02
    assert note(model) == REPLAYED and ours.layers[1].buffer.tensors()[0].dtype == torch.uint8
    # The first block's inputs are the same on both sides, so C must round nearly every one as torch does.
    for name in ("keys", "values"):
        found, expected = (getattr(copy.deepcopy(cache).layers[0], name) for cache in (ours, theirs))
        assert (found == expected).float().mean() > 0.99
    assert tiny.distance(decode(model), decode(plain)) < 0.02


def test_a_mask_of_floats_and_one_of_the_wrong_length():
    model = sharp()
    mask, token, results = torch.randn(2, 1, 1, 10), tiny.token_ids(2, 1), []
    for each in (as_written(model), model):
        decode(each, cache := DynamicCache(config=model.config))
        results.append(each(token, attention_mask=mask, past_key_values=cache).logits)
    assert tiny.distance(*results) < 0.01 and note(model) == REPLAYED
    with pytest.raises(ValueError, match="covers 10 positions, and the cache has 11"):
        model(token, attention_mask=mask, past_key_values=cache)
    assert cache.get_seq_length() == 10


CHANGES = {
    "attribute": lambda model: setattr(block(model).self_attn, "scaling", 3.0),
    "new data": lambda model: setattr(block(model).input_layernorm.weight, "data", torch.randn(64)),
    "in place": lambda model: block(model).mlp.up_proj.weight_scale.mul_(2),
    "parameter": lambda model: setattr(block(model).mlp.up_proj, "bias", torch.nn.Parameter(torch.randn(128))),
    "module": lambda model: setattr(block(model).mlp, "act_fn", torch.nn.Tanh()),
    "class": lambda model: setattr(block(model).mlp.act_fn, "__class__", torch.nn.Sigmoid),
    "float layer": lambda model: block(model).mlp.down_proj.weight.mul_(2),
    "order": lambda model: model.model.layers.insert(0, model.model.layers.pop(1)),
    "dtype": lambda model: model.to(torch.float16).to(torch.float32),
    "shared memory": lambda model: [parameter.share_memory_().mul_(1) for parameter in model.parameters()],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:A quantized layer's weight")
def test_a_change_after_recording_is_followed(change):
    model = sharp()
    before = decode(model)
    CHANGES[change](model)
    assert agrees(model) and note(model) == REPLAYED
    assert change in ("dtype", "shared memory") or tiny.distance(decode(model), before) > 0.05


def test_ordinary_use_does_not_record_again(monkeypatch):
    model = sharp()
    first = decode(model)
    monkeypatch.setattr("hf_quant_ext.decode.cpu.replayer.record", None)
    model.eval()(tiny.token_ids())
    assert torch.equal(decode(model), first)


def test_hooks_always_run():
    model, seen = sharp(), []
    decode(model)
    block(model).register_forward_hook(lambda *_: seen.append("block"))
    decode(model, steps=1)
    assert seen == ["block"] * 2 and note(model) == REPLAYED
    for register in (block(model).mlp.register_forward_pre_hook, torch.nn.modules.module.register_module_forward_hook):
        seen.clear()
        with register(lambda module, *_: seen.append(module)):
            decode(model, steps=3)
        assert seen.count(block(model).mlp) == 4
        assert "mlp has a hook" in str(summary(model))
    assert agrees(model) and note(model) == REPLAYED


@pytest.mark.parametrize("where", ["instance", "class", "file", "attention"])
def test_patched_code_always_runs(where, monkeypatch):
    model, calls = sharp(), []
    decode(model)
    owner, name = {
        "instance": (block(model).mlp, "forward"),
        "class": (modeling_llama.LlamaMLP, "forward"),
        "file": (modeling_llama, "apply_rotary_pos_emb"),
        "attention": (modeling_llama.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa"),
    }[where]
    original = owner[name] if where == "attention" else getattr(owner, name)
    patch = monkeypatch.setitem if where == "attention" else monkeypatch.setattr
    patch(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    decode(model, steps=3)
    assert len(calls) == (4 if where == "instance" else 8)
    assert "ran in Python" in note(model)


def test_outputs_from_inside_are_still_collected():
    model = sharp(family="mixtral")
    decode(model, cache := DynamicCache(config=model.config))
    out = model.model(tiny.token_ids(2, 1), past_key_values=cache, output_router_logits=True)
    assert [logits.shape for logits in out.router_logits] == [(2, 4)] * 2
    assert agrees(model) and note(model) == REPLAYED


def test_lora_is_replayed_and_can_be_switched():
    model = sharp()
    plain = decode(model)
    tuned = get_peft_model(
        model, LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    ).eval()
    assert agrees(tuned) and note(tuned) == REPLAYED
    assert tiny.distance(first := decode(tuned), plain) > 0.05
    with tuned.disable_adapter():
        assert torch.equal(decode(tuned), plain)
    assert torch.equal(decode(tuned), first)
    block(model).mlp.down_proj.scaling["default"] *= 5
    assert agrees(tuned) and tiny.distance(decode(tuned), first) > 0.05


class OwnLayer(DynamicLayer):
    def update(self, *args, **kwargs):
        return super().update(*args, **kwargs)


def test_what_cannot_be_replayed_runs_as_written_and_says_why(monkeypatch):
    def said(model, **options):
        assert torch.equal(decode(model, **copy.deepcopy(options)), decode(as_written(model), **options))
        return note(model)

    assert "computes on positions, the mask or the cache" in said(sharp(family="bloom"))
    model, cache = sharp(), DynamicCache()
    cache.layers += [OwnLayer(), OwnLayer()]
    assert "its cache is of another kind" in said(model, cache=cache)
    block(model).mlp.act_fn = model.model.layers[0].mlp.act_fn = torch.nn.Mish()
    assert "it uses aten.mish" in said(model)
    set_backend(model, "reference")
    assert "cpu kernel" in said(model)
    model.config._attn_implementation = "other"
    monkeypatch.setitem(modeling_llama.ALL_ATTENTION_FUNCTIONS._global_mapping, "other", sdpa_attention_forward)
    assert "its attention is other" in said(model)


def test_gradients_and_autocast_take_the_ordinary_way():
    model = sharp()
    with torch.enable_grad():
        assert decode(model).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(decode(model), decode(as_written(model)))
    assert not summary(model).notes


def test_a_wrong_recording_is_not_used(monkeypatch):
    attend, model = Assembler.attend, sharp()
    monkeypatch.setattr(Assembler, "attend", lambda self, *given: attend(self, *given[:3], -given[3]))
    with pytest.warns(UserWarning, match="differs from the block itself"):
        assert torch.equal(decode(model), decode(as_written(model)))


def test_a_block_that_keeps_changing_is_not_recorded_at_each_step():
    model = sharp()
    block(model).register_forward_pre_hook(lambda module, _: setattr(module.mlp, "mark", object()))
    assert agrees(model, steps=12)
    assert "keep changing" in note(model)


def test_values_that_are_not_finite_reach_the_output():
    model = sharp()
    decode(model, cache := DynamicCache(config=model.config))
    cache.layers[0].keys[0, 0, 1, 0] = torch.nan
    logits = model(tiny.token_ids(2, 1), past_key_values=cache).logits
    assert logits[0].isnan().all() and logits[1].isfinite().all()


def test_threads_neither_change_nor_mix_results():
    model, threads = sharp(hidden_size=256, intermediate_size=512), torch.get_num_threads()
    expected = [decode(model, rows=rows, steps=20) for rows in (1, 2, 3)]
    try:
        torch.set_num_threads(3)
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(torch.no_grad()(lambda rows: decode(model, rows=rows, steps=20)), (1, 2, 3)))
    finally:
        torch.set_num_threads(threads)
    assert all(tiny.distance(*pair) < 0.01 for pair in zip(found, expected, strict=True))


def test_names_stay_and_memory_is_freed_at_once():
    model = sharp()
    decode(model)
    assert isinstance(block(model), modeling_llama.LlamaDecoderLayer) and repr(model) == repr(as_written(model))
    assert torch.equal(decode(pickle.loads(pickle.dumps(model))), decode(model))
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(block(model).mlp.up_proj.weight_packed.untyped_storage())
        del model.model.layers[1]
        assert weight() is None
    finally:
        gc.enable()


def test_the_switch(monkeypatch):
    monkeypatch.setenv("HF_QUANT_EXT_REPLAY", "0")
    assert type(block(sharp())) is modeling_llama.LlamaDecoderLayer
    monkeypatch.setenv("HF_QUANT_EXT_REPLAY", "off")
    with pytest.raises(ValueError, match="HF_QUANT_EXT_REPLAY must be 0 or 1, not 'off'"):
        sharp()


@pytest.mark.parametrize(("family", "backend"), [("llama", "inductor"), ("mixtral", "aot_eager")])
def test_a_compiled_model_runs_its_blocks_as_written(family, backend):
    torch.compiler.reset()
    model = sharp(family=family)

    def run(model, forward):
        cache = StaticCache(model.config, 12)
        model(tiny.token_ids(2, 5), past_key_values=cache)
        steps = [forward(tiny.token_ids(2, 1, seed), past_key_values=cache).logits for seed in range(3)]
        assert cache.get_seq_length() == 8
        return torch.cat(steps, 1)

    plain = as_written(model)
    assert (
        tiny.distance(run(model, torch.compile(model.forward, fullgraph=True, backend=backend)), run(plain, plain))
        < 0.01
    )
    assert not summary(model).notes


def test_an_exported_graph_holds_no_replay_and_takes_any_batch():
    layer, rotation = block(sharp()), (torch.rand(1, 1, 16), torch.rand(1, 1, 16))
    shapes = {"hidden_states": {0: torch.export.Dim("batch", min=2, max=100)}, "position_embeddings": (None, None)}
    given = {"position_embeddings": rotation}
    program = torch.export.export(layer, (torch.randn(3, 1, 64),), given, dynamic_shapes=shapes, strict=True)
    assert "replay" not in str(program.graph)
    x = torch.randn(40, 1, 64)
    torch.testing.assert_close(program.module()(x, **given), layer(x, **given))


def test_decoding_does_not_change_what_is_saved(tmp_path):
    model = sharp()
    as_written(model).save_pretrained(tmp_path / "before")
    decode(model)
    model.save_pretrained(tmp_path / "after")
    assert all(
        path.read_bytes() == (tmp_path / "after" / path.name).read_bytes() or path.name == "README.md"
        for path in (tmp_path / "before").iterdir()
    )
    assert "replay" not in (tmp_path / "after" / "README.md").read_text()


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 7})])
def test_a_growing_cache_passes_between_eager_and_compiled_steps(family, changes):
    torch.compiler.reset()
    model, results = sharp(family=family, **changes), []
    for each in (model, as_written(model)):
        decode(each, cache := DynamicCache(config=model.config))
        compiled = torch.compile(each.forward, fullgraph=True, backend="eager")
        steps = enumerate((compiled, compiled, each, compiled))
        results.append(
            torch.cat([step(tiny.token_ids(2, 1, seed), past_key_values=cache).logits for seed, step in steps])
        )
        assert cache.get_seq_length() == 13
    assert tiny.distance(*results) < 0.01


def test_a_tokenizer_that_is_given_to_generate_does_not_stop_it():
    model, options = sharp(), {"max_new_tokens": 4, "tokenizer": tiny.tokenizer()}
    assert torch.equal(model.generate(tiny.token_ids(), **options), model.generate(tiny.token_ids(), max_new_tokens=4))
    model.generate(tiny.token_ids(), **options)
    assert note(model) == REPLAYED


@pytest.mark.skipif(sys.platform != "linux", reason="it is for GNU OpenMP")
def test_a_load_leaves_no_openmp_workers_to_crowd_another_threads():
    threads, process = torch.get_num_threads(), psutil.Process()
    torch.set_num_threads(4)
    try:
        torch.ones(1 << 20).exp()
        sharp()
        after_loading = {thread.id for thread in process.threads()}
        torch.ones(1 << 20).exp()
        assert len({thread.id for thread in process.threads()} - after_loading) == 3 and torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(threads)
