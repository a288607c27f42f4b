"""The final norm and the head, replayed after the blocks."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import StaticCache

import tiny
from decoding import as_written, decode, sharp
from hf_quant_ext import HqqExtConfig, quantize
from hf_quant_ext.decode.cpu.lm_head import NormOrHeadReplayer
from hf_quant_kernels.replay.program import Program

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def replayed(monkeypatch):
    """The class names of the modules that were replayed, in their order."""
    seen, recorded, look_up, call_on = [], {}, NormOrHeadReplayer.look_up, Program.call_on

    def noting_its_program(self, module, signature):
        if not isinstance(found := look_up(self, module, signature), str):
            recorded[id(found.program)] = type(module).__name__
        return found

    def noting_a_call(program, *given):
        seen.extend([recorded[id(program)]] if id(program) in recorded else [])
        return call_on(program, *given)

    monkeypatch.setattr(NormOrHeadReplayer, "look_up", noting_its_program)
    monkeypatch.setattr(Program, "call_on", noting_a_call)
    return seen


def agrees(model, tolerance=0.01, **options):
    return tiny.distance(decode(model, **options), decode(as_written(model), **options)) < tolerance


@pytest.mark.parametrize(
    ("family", "dtype", "rows", "names"),
    [
        ("llama", torch.bfloat16, 1, ["LlamaRMSNorm", "Linear"]),
        ("llama", torch.float16, 1, ["LlamaRMSNorm"]),
        ("gpt2", torch.float32, 2, ["LayerNorm", "Linear"]),
        ("phi", torch.float32, 5, ["LayerNorm", "Linear"]),  # its head has a bias
    ],
)
def test_each_token_ends_in_c_and_the_prompt_does_not(family, dtype, rows, names, replayed):
    assert agrees(sharp(family=family, dtype=dtype), 0.01 if dtype == torch.float32 else 0.05, rows=rows)
    assert replayed == names * 4


def test_with_a_static_cache_and_a_packed_head(replayed):
    model = sharp(HqqExtConfig(effort="fast", lm_head_bits=8))
    found, expected = (decode(each, StaticCache(model.config, 9)) for each in (model, as_written(model)))
    assert tiny.distance(found, expected) < 0.01 and replayed == ["LlamaRMSNorm", "QuantLinear"] * 4


def test_a_prompt_gives_the_same_bits_whatever_ran_before():
    model, ids = sharp(), tiny.token_ids(1, 6)
    before = model(ids, logits_to_keep=1).logits
    held = model.model(ids[:, :1], past_key_values=model.model(ids).past_key_values)
    assert torch.equal(model(ids, logits_to_keep=1).logits, before) and held.last_hidden_state is not None


CHANGES = {
    "the norm's attribute": lambda model: setattr(model.model.norm, "variance_epsilon", 30.0),
    "the norm's data": lambda model: setattr(model.model.norm.weight, "data", torch.randn(64)),
    "the head in place": lambda model: model.lm_head.weight.neg_(),
    "a new weight": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(torch.randn(256, 64))),
    "a bias": lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.randn(256))),
    "a hook": lambda model: model.model.norm.register_forward_hook(lambda _, __, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change):
    before = decode(model := sharp())
    CHANGES[change](model)
    assert agrees(model) and tiny.distance(decode(model), before) > 0.05


def test_a_patched_linear_is_followed(monkeypatch):
    before, linear = decode(model := sharp()), torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *given: -linear(*given))
    assert tiny.distance(decode(model), -before) < 0.01


def test_a_vocabulary_that_grows():
    decode(model := sharp())
    model.resize_token_embeddings(300)
    assert agrees(model) and decode(model).shape[-1] == 300


@pytest.mark.filterwarnings("ignore:A quantized layer's weight was changed")
def test_a_packed_head_that_was_replayed_can_be_pickled_and_written_to():
    before = decode(model := sharp(HqqExtConfig(effort="fast", lm_head_bits=8)))
    assert torch.equal(decode(pickle.loads(pickle.dumps(model))), before)
    model.lm_head.weight = -model.lm_head.weight
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert tiny.distance(decode(each), -before) < 0.01


def test_a_head_that_was_replayed_can_be_packed():
    decode(model := sharp())
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model = quantize(tuned, HqqExtConfig(effort="fast", lm_head_bits=8))
    assert model.lm_head.float_class is torch.nn.Linear and agrees(model)
