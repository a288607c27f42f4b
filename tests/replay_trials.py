"""Draws random configs and things to do to a cache, and compares decoding with replay on and off.

python tests/replay_trials.py FIRST_SEED COUNT
"""

import copy
import pickle
import random
import sys
import tempfile
import warnings

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

import tiny
from hf_quant_ext import Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig, decode, summary

FAMILIES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3_text",
    "phi",
    "phi3",
    "cohere",
    "gpt_neox",
    "mixtral",
    "olmoe",
]
CACHES = ["dynamic", "dynamic", "without a config", "static"]


def settings(draw, family):
    """Edge sizes come up as often as ordinary ones."""
    key_heads, sharing = draw.choice([1, 2, 3]), 1 if family == "gpt_neox" else draw.choice([1, 2, 5])
    head = draw.choice([2, 6, 16, 32, 34, 160, 544])
    common = {
        "num_hidden_layers": 1 if head > 100 else 2,
        "num_attention_heads": key_heads * sharing,
        "num_key_value_heads": key_heads,
        "intermediate_size": draw.choice([0, 1, 32, 96]),
        "hidden_act": draw.choice(["silu", "gelu", "gelu_new", "relu2", "tanh"]),
        "initializer_range": 0.1,
        "attention_bias": draw.random() < 0.5,
    }
    if family in ("gpt_neox", "cohere", "phi", "phi3", "olmoe"):  # their heads fill the hidden size
        head = draw.choice([32, 64])
        common["hidden_size"] = head * key_heads * sharing
    else:
        common |= {"head_dim": head, "hidden_size": key_heads * sharing * draw.choice([32, 64])}
    if family in ("mistral", "mixtral", "gemma3_text", "phi3", "qwen2"):
        common |= {"sliding_window": draw.choice([1, 2, 3, 9]), "use_sliding_window": True, "max_window_layers": 1}
    if family in ("phi", "phi3"):
        common["partial_rotary_factor"] = draw.choice([0.0625, 0.5, 1.0])
    if family in ("mixtral", "olmoe"):
        experts = draw.choice([1, 3])
        common |= {"num_local_experts" if family == "mixtral" else "num_experts": experts}
        common |= {"num_experts_per_tok": draw.choice([1, experts]), "intermediate_size": 32}
    return tiny.TEXT | common


def model_for(draw):
    family = draw.choice(FAMILIES)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings(draw, family)))
    tiny.randomize(plain)
    config = draw.choice([HqqExtConfig(draw.choice([2, 3, 4, 8]), 32)] * 3 + [W8A8ExtConfig(), Fp8ExtConfig()])
    # The C kernels take only widths that 32 divides, and a block is replayed only if its packed layers run on them.
    layers = [(name, part) for name, part in plain.named_modules() if isinstance(part, torch.nn.Linear)]
    config.modules_to_not_convert = [name for name, layer in layers if layer.in_features % 32]
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def change(cache, name, rows):
    """The cache to go on with."""
    if name == "copy":
        return copy.deepcopy(cache)
    if name == "pickle":
        return pickle.loads(pickle.dumps(cache))
    if name == "reorder":
        cache.reorder_cache(torch.arange(rows).flip(0))
    elif name == "edit":
        cache.layers[0].values.mul_(0.5)
    elif name == "crop":
        cache.crop(-1)
    elif name == "reset":
        cache.reset()
    return cache


def outcomes(model, seed):
    """The logits of each step, or the kind of error that it raised."""
    draw = random.Random(seed)
    rows, kind, padding = draw.choice([1, 2, 3]), draw.choice(CACHES), draw.choice([0, 0, 1])
    cache = StaticCache(model.config, 40) if kind == "static" else DynamicCache(config=model.config)
    cache = DynamicCache() if kind == "without a config" else cache
    for step in range(10):
        name = draw.choice(["copy", "pickle", "reorder", "edit", "crop", "reset", *[None] * 8]) if step else None
        ids = tiny.token_ids(rows, draw.choice([1, 1, 1, 1, 3]), step)
        try:
            cache = change(cache, name, rows)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:  # not every cache takes every change
            yield type(error)
        mask = torch.ones(rows, int(cache.get_seq_length()) + ids.shape[1], dtype=torch.long)
        mask[0, : min(padding, mask.shape[1] - 1)] = 0
        try:
            yield model(ids, attention_mask=mask, past_key_values=cache).logits[:, -1]
        except (RuntimeError, ValueError):  # transformers itself fails on some windows
            yield Exception
            return


@torch.no_grad()
def trial(seed):
    """Raises if replay changes a result. Returns whether the last token was replayed."""
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "A recording of")
        model = model_for(random.Random(seed))
        decode.remove(plain := copy.deepcopy(model))
        for found, expected in zip(outcomes(model, seed), outcomes(plain, seed), strict=True):
            if isinstance(expected, torch.Tensor):
                assert tiny.distance(found, expected) < 0.02, (seed, model.config)
            else:
                assert found is expected, (seed, model.config)
    notes = " ".join(summary(model).notes)
    assert "does not fit" not in notes, (seed, notes)
    return "were replayed" in notes


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(f"{sum(trial(seed) for seed in range(first, first + count))} of {count} were replayed, and all agree.")
