"""A whole step in one call of C must give what the model's own loop gives."""

import gc
import weakref

import pytest
import torch
from transformers import DynamicCache

import tiny
from decoding import as_written, decode, sharp
from hf_quant_ext import HqqExtConfig, W8A8ExtConfig
from hf_quant_ext.decode import checking
from hf_quant_ext.decode.cpu import chain

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def calls(monkeypatch):
    """How many modules each call of C has run. After the blocks come two more, the norm and the head."""
    seen, run_all = [], chain.run_all
    monkeypatch.setattr(chain, "run_all", lambda *given: (seen.append(len(given)), run_all(*given)))
    return seen


@pytest.fixture
def model():
    decode(model := sharp(num_hidden_layers=4))
    return model


def agrees(model, **options):
    return tiny.distance(decode(model, **options), decode(as_written(model), **options)) < 0.01


@pytest.mark.parametrize("padded", [False, True])
def test_all_blocks_run_in_one_call_with_the_same_result(padded, calls):
    model = sharp(num_hidden_layers=4)
    together = decode(model, padded=padded)
    assert calls == [6] * 4
    model.model.layers[0].register_forward_hook(lambda *_: None)
    assert torch.equal(decode(model, padded=padded), together) and calls == [6] * 4


def test_blocks_with_other_masks_and_positions_share_the_call(calls):
    kinds = ("sliding_attention", "sliding_attention", "full_attention")
    folder = tiny.made("gemma3_text", {"num_hidden_layers": 3, "layer_types": list(kinds), "sliding_window": 6})
    assert agrees(tiny.load(HqqExtConfig(effort="fast"), "gemma3_text", folder), steps=6)
    assert calls == [5] * 6


def test_a_window_that_only_the_mask_has(calls):
    model = sharp(family="mistral", sliding_window=4)
    found, expected = (decode(each, DynamicCache(), padded=True) for each in (model, as_written(model)))
    assert tiny.distance(found, expected) < 0.01 and calls == [4] * 4


def test_layers_of_the_cache_may_differ_in_length(model, calls):
    def results(model):
        decode(model, cache := DynamicCache(config=model.config))
        cache.layers[2].crop(-4)
        calls.clear()
        return torch.cat([model(tiny.token_ids(2, 1, seed), past_key_values=cache).logits for seed in range(3)])

    expected = results(as_written(model))
    assert tiny.distance(results(model), expected) < 0.01 and not calls


def test_a_later_layer_of_the_cache_that_is_given_another_update_is_followed(model):
    def results(model):
        decode(model, cache := DynamicCache(config=model.config))
        cache.layers[2].update = lambda keys, values, *_, **__: (keys, values)
        return model(tiny.token_ids(2, 1), past_key_values=cache).logits

    expected = results(as_written(model))
    assert tiny.distance(results(model), expected) < 0.01


CHANGES = {
    "attribute": lambda block: setattr(block.self_attn, "scaling", 3.0),
    "new data": lambda block: setattr(block.input_layernorm.weight, "data", torch.randn(64)),
    "class": lambda block: setattr(block.mlp.act_fn, "__class__", torch.nn.Sigmoid),
    "shared memory": lambda block: [
        parameter.share_memory_().mul_(1.5)
        for parameter in block.mlp.down_proj.parameters()
        if parameter.is_floating_point()
    ],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_later_block_is_followed(model, change, calls):
    before = decode(model)
    CHANGES[change](model.model.layers[2])
    assert agrees(model) and tiny.distance(decode(model), before) > 0.05
    assert calls[-1] == 6


@pytest.mark.parametrize("place", [0, 1])
def test_a_hook_that_edits_a_later_block_in_place_is_followed(model, place):
    def results(model):
        scales = model.model.layers[3].mlp.up_proj.weight_scale
        model.model.layers[place].register_forward_hook(lambda *_: (scales.neg_(), None)[1])
        return decode(model)

    expected = results(as_written(model))
    assert tiny.distance(results(model), expected) < 0.01


def test_a_loop_of_the_users_own_runs_each_block_in_its_turn(model, calls):
    def results(model):
        decode(model, cache := DynamicCache(config=model.config))
        for _ in range(3):
            hidden = model.model.embed_tokens(tiny.token_ids(2, 1))
            rotation = model.model.rotary_emb(hidden, torch.tensor([[9]]))
            for block in model.model.layers:
                hidden = block(hidden, position_embeddings=rotation, past_key_values=cache)
                model.model.layers[3].mlp.up_proj.weight_scale.mul_(1.2)
        return hidden

    expected = results(as_written(model))
    assert tiny.distance(results(model), expected) < 0.01


class Meddling(torch.nn.ModuleList):
    """Acts between two blocks, as a model's own loop might."""

    def __getitem__(self, _):
        for at, block in enumerate(self):
            yield (lambda hidden, block=block, **named: self.call(block, hidden, named)) if at == 2 else block


MEDDLING = {
    "edits the hidden states": lambda block, hidden, named: block(hidden.mul_(2), **named),
    "gives other hidden states": lambda block, hidden, named: block(hidden * 2, **named),
    "gives other positions": lambda block, hidden, named: block(
        hidden, **named | {"position_embeddings": named["position_embeddings"][::-1]}
    ),
    "edits the cache": lambda block, hidden, named: (
        [layer.values.mul_(2) for layer in (named.get("cache") or named["past_key_values"]).layers[:2]],
        [
            layer.values.mul_(2)
            for layer in (named.get("cache") or named["past_key_values"]).layers[2:]
            if layer.is_initialized
        ],
        block(hidden, **named),
    )[-1],
    "skips a block": lambda block, hidden, named: hidden if hidden.shape[1] == 1 else block(hidden, **named),
}


@pytest.mark.parametrize("how", MEDDLING)
def test_a_loop_that_does_more_runs_block_by_block(model, how, calls):
    plain, caches = as_written(model), [DynamicCache(config=model.config) for _ in range(2)]
    for each in (model, plain):
        each.model.layers.__class__, each.model.layers.call = Meddling, MEDDLING[how]
    assert tiny.distance(decode(model, caches[0]), decode(plain, caches[1])) < 0.01
    assert not calls
    assert len({tuple(layer.get_seq_length() for layer in cache.layers) for cache in caches}) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_packed_head_is_in_the_call(dtype, calls):
    model = sharp(HqqExtConfig(effort="fast", lm_head_bits=8), dtype=dtype)
    assert tiny.distance(decode(model), decode(as_written(model))) < 0.05 and calls[-1] == 4


def test_the_base_model_and_the_head_may_be_called_apart(model, calls):
    def results(model):
        decode(model, cache := DynamicCache(config=model.config))
        hidden = model.model(tiny.token_ids(2, 1), past_key_values=cache).last_hidden_state
        model.lm_head.weight.neg_()
        return torch.cat([model.lm_head(hidden), model(tiny.token_ids(2, 1), past_key_values=cache).logits])

    expected = results(as_written(model))
    assert tiny.distance(results(model), expected) < 0.01 and calls == [6] * 5


def own_forward(model, change):
    forward = model.model.forward
    model.model.forward = lambda **named: (forward(**named), change())[0]


BEFORE_THE_HEAD = {
    "a hook on the base model": lambda model, change: model.model.register_forward_hook(lambda *_: change()),
    "a forward of the user's own": own_forward,
    "a hook on the norm": lambda model, change: model.model.norm.register_forward_hook(lambda *_: change()),
    "a hook on the head": lambda model, change: model.lm_head.register_forward_pre_hook(lambda *_: change()),
}


@pytest.mark.parametrize("where", BEFORE_THE_HEAD)
def test_code_that_edits_the_head_in_place_during_a_step_is_followed(model, where):
    def results(model):
        BEFORE_THE_HEAD[where](model, lambda: (model.lm_head.weight.data.neg_(), None)[1])
        return decode(model)

    expected = results(as_written(model))
    assert tiny.distance(results(model), expected) < 0.01


class MeddlingAtTheEnd(torch.nn.ModuleList):
    def __getitem__(self, _):
        return [*list(self)[:-1], lambda *given, **named: list(self)[-1](*given, **named).neg_()]


def test_an_edit_before_the_norm_is_followed(model):
    plain = as_written(model)
    model.model.layers.__class__ = plain.model.layers.__class__ = MeddlingAtTheEnd
    assert tiny.distance(decode(model), decode(plain)) < 0.01


def test_the_head_may_be_given_other_positions():
    def results(model):
        decode(model, cache := DynamicCache(config=model.config))
        for _ in range(20):
            model(tiny.token_ids(2, 2), past_key_values=cache, logits_to_keep=torch.tensor([0, 1]))
        return model(tiny.token_ids(2, 2), past_key_values=cache, logits_to_keep=torch.tensor([1, 0])).logits

    expected = results(as_written(model := sharp()))
    assert tiny.distance(results(model), expected) < 0.01


def test_blocks_that_are_not_reached_gain_no_keys(model):
    decode(model, cache := DynamicCache(config=model.config))
    model.config.num_hidden_layers = 2
    for _ in range(3):
        model(tiny.token_ids(2, 1), past_key_values=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [12, 12, 9, 9]
    model.config.num_hidden_layers = 4
    assert agrees(model)


def test_a_block_that_is_used_twice(model):
    model.model.layers[2] = model.model.layers[1]
    assert agrees(model)


def test_no_cache_and_no_removed_block_is_kept_alive(model):
    gc.collect()
    gc.disable()
    try:
        decode(model, cache := DynamicCache(config=model.config))
        kept = weakref.ref(cache), weakref.ref(model.model.layers[3].mlp.up_proj.weight_packed.untyped_storage())
        del cache, model.model.layers[3]
        assert [reference() for reference in kept] == [None, None]
    finally:
        gc.enable()


def test_what_a_model_computes_before_its_blocks_and_after_its_head_is_kept(calls):
    assert agrees(sharp(family="granite", logits_scaling=4.0, embedding_multiplier=3.0)) and calls == [4] * 4


def test_a_chain_that_gives_other_results_is_never_used(calls, monkeypatch):
    monkeypatch.setattr(chain, "_mask", lambda _, positions, *__: (torch.arange(positions) < 2).view(1, 1, 1, -1))
    with pytest.warns(UserWarning, match="its recording gave other results"):
        assert agrees(sharp(), steps=6)
    assert len(calls) == 3


def test_a_model_that_amplifies_rounding_is_not_taken_for_a_wrong_recording(calls, monkeypatch):
    """A real W8A8 model's keys differ by up to a half in its last layers. Here the tolerance is made small instead."""
    monkeypatch.setattr(checking, "_TOLERANCE", 1e-4)
    with tiny.no_warnings():
        decode(sharp(W8A8ExtConfig(), dtype=torch.bfloat16, num_hidden_layers=4), steps=5)
    assert calls == [6] * 5
