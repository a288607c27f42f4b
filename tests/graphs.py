"""What the tests of CUDA graphs share. The oracle is the model's own code on the CPU, on the reference backend."""

import copy

import torch
from transformers import DynamicCache

import tiny
from decoding import as_written, sharp
from hf_quant_ext import HqqExtConfig, set_backend, summary

GRAPH = "The last token was replayed as a CUDA graph."
# All is float32, so a graph differs from the oracle only by the order of its sums.
CLOSE = 1e-4


def pair(family="llama", config=None, dtype=torch.float32, **changes):
    """A model on the GPU, and its oracle."""
    config = config or HqqExtConfig(effort="fast", group_size=32)
    if tiny.FAMILIES[family][0] == tiny.CAUSAL:
        model = sharp(config, family, dtype, **changes)
    else:
        model = tiny.load(config, family, dtype=dtype)
    oracle = as_written(model)
    set_backend(oracle, "reference")
    return model.to("cuda"), oracle


def generated(model, tokens=3, **given):
    """The result of `generate`, by default for two prompts of which the first is padded."""
    if "input_ids" not in given:
        given |= {"input_ids": tiny.token_ids(2, 5), "attention_mask": torch.tensor([[0, 0, 1, 1, 1], [1] * 5])}
    given = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in given.items()}
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    return model.generate(
        **lengths | {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | given
    )


def logits(model, tokens=3, **given):
    """Of each step after the prompt's."""
    return torch.stack(generated(model, tokens, **given).logits[1:]).cpu()


def error(model, oracle, tokens=3, **given):
    return tiny.distance(logits(model, tokens, **copy.deepcopy(given)), logits(oracle, tokens, **given))


def filled_cache(oracle, device, length=5, rows=1, cache=None):
    """After a prompt, which the oracle reads more quickly than the interpreter."""
    cache = DynamicCache(config=oracle.config) if cache is None else cache
    oracle(tiny.token_ids(rows, length), past_key_values=cache)
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.to(device), layer.values.to(device)
    return cache


def steps(model, cache, count=2, rows=1, **options):
    """The logits of so many calls, each with one more token."""
    tokens = [tiny.token_ids(rows, 1, seed).to(model.device) for seed in range(count)]
    return torch.cat([model(ids, past_key_values=cache, **options).logits.cpu() for ids in tokens], 1)


def step_error(model, oracle, count=2, length=5, rows=1, **options):
    caches = [filled_cache(oracle, each.device, length, rows) for each in (model, oracle)]
    found, expected = (
        steps(each, cache, count, rows, **options) for each, cache in zip((model, oracle), caches, strict=True)
    )
    return tiny.distance(found, expected)


def note(model):
    return summary(model).notes[-1]
