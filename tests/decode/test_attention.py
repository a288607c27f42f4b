"""Each kind of attention that is replayed, against the blocks as transformers wrote them."""

import pytest
import torch
from transformers import DynamicCache, StaticCache

import tiny
from decoding import REPLAYED, as_written, decode, note, sharp
from hf_quant_ext import HqqExtConfig, summary
from hf_quant_ext.decode.cpu import replayer
from hf_quant_kernels.replay.assembler import Assembler

pytestmark = pytest.mark.usefixtures("no_gradients")


def eager(family, dtype=torch.float32, **changes):
    model = sharp(family=family, dtype=dtype, **changes)
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        ("llama", torch.float32, {}),
        ("llama", torch.float16, {}),
        ("gemma2", torch.float32, {"attn_logit_softcapping": 0.3, "sliding_window": 6}),
        ("gemma2", torch.bfloat16, {}),
        ("gpt_oss", torch.float32, {"sliding_window": 6}),
    ],
)
def test_eager_attention_with_caps_and_sinks(family, dtype, changes):
    model = eager(family, dtype, **changes)
    for padded in (False, True):
        found, expected = decode(model, padded=padded), decode(as_written(model), padded=padded)
        assert tiny.distance(found, expected) < (0.01 if dtype == torch.float32 else 0.05)
        assert note(model) == REPLAYED


@pytest.mark.parametrize(("family", "place"), [("gemma2", 4), ("gpt_oss", 5)])
def test_a_recording_without_the_cap_or_the_sinks_is_not_used(family, place, monkeypatch):
    attend, model = Assembler.attend, eager(family)
    monkeypatch.setattr(Assembler, "attend", lambda self, *given: attend(self, *given[:place]))
    with pytest.warns(UserWarning, match="differs from the block itself"):
        assert torch.equal(decode(model), decode(as_written(model)))


def test_eager_attention_that_does_more_is_left_to_python(monkeypatch):
    monkeypatch.setattr("hf_quant_ext.decode.proxies._PLAIN_EAGER", {"module", "query", "key", "value"})
    model = eager("llama")
    assert tiny.distance(decode(model), decode(as_written(model))) < 0.01
    assert "all but their self_attn. For each, its eager attention uses" in note(model)


@pytest.mark.parametrize("groups", [{}, {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}])
def test_latent_attention_and_routing_by_groups(groups):
    model = sharp(family="deepseek_v3", **groups)
    assert tiny.distance(decode(model, steps=8, padded=True), decode(as_written(model), steps=8, padded=True)) < 0.01
    assert note(model).startswith(REPLAYED[:-1])


def seq2seq_logits(model, length, steps=5):
    """The tokens are forced, so that both models decode the same text."""
    torch.manual_seed(length)
    if model.config.model_type == "whisper":
        given = {"input_features": torch.randn(2, 8, 32)}
    else:
        given = {"input_ids": tiny.token_ids(2, length), "attention_mask": torch.ones(2, length, dtype=torch.long)}
        given["attention_mask"][0, -2:] = 0
    cache, logits = None, []
    for ids in tiny.token_ids(2, steps, seed=1).split(1, 1):
        out = model(**given, decoder_input_ids=ids, past_key_values=cache, use_cache=True)
        cache = out.past_key_values
        logits.append(out.logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize(
    ("family", "changes", "said"),
    [
        ("whisper", {"decoder_layers": 2, "init_std": 0.15}, "2 of 2"),
        ("bart", {"decoder_layers": 2, "init_std": 0.15}, "2 of 2"),
        ("t5", {"num_decoder_layers": 3}, "2 of 5"),  # its first block works out the bias of each position
    ],
)
def test_cross_attention(family, changes, said, monkeypatch):
    model = tiny.load(HqqExtConfig(effort="fast"), family, tiny.source(family, **changes))
    for length in (6, 9):
        assert tiny.distance(seq2seq_logits(model, length), seq2seq_logits(as_written(model), length)) < 0.01
        monkeypatch.setattr(replayer, "record", None)  # one recording serves every length of input
    assert any(f"{said} blocks were replayed in C." in line for line in summary(model).notes)


def in_threes(model, cache, steps):
    """As speculative decoding does: some of each step's tokens are then dropped, if the cache can do that."""
    ids, logits = tiny.token_ids(2, 5 + 3 * steps), []
    model(ids[:, :5], past_key_values=cache)
    for step, chunk in enumerate(ids[:, 5:].split(3, 1)):
        logits.append(model(chunk, past_key_values=cache).logits)
        if step % 2 and type(cache) is DynamicCache and not any(cache.is_sliding):
            cache.crop(-2)
    return torch.cat(logits, 1)


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 7}), ("mixtral", {})])
@pytest.mark.parametrize("static", [False, True])
def test_a_few_tokens_at_once(family, changes, static, monkeypatch):
    monkeypatch.setattr(replayer, "_SIGHTINGS", 1)
    model = sharp(family=family, **changes)
    caches = [StaticCache(model.config, 40) if static else DynamicCache(config=model.config) for _ in range(2)]
    found, expected = (in_threes(m, c, 6) for m, c in zip((model, as_written(model)), caches, strict=True))
    assert tiny.distance(found, expected) < 0.01 and note(model) == REPLAYED
    assert caches[0].get_seq_length() == caches[1].get_seq_length()


def test_prompts_and_rare_lengths_are_not_recorded():
    model, mask = sharp(), torch.tensor([[0, 1, 1, 1]])
    for _ in range(20):
        model(tiny.token_ids(1, 4), attention_mask=mask)
    in_threes(model, DynamicCache(config=model.config), 16)
    assert not summary(model).notes
    in_threes(model, DynamicCache(config=model.config), 1)
    assert note(model) == REPLAYED
