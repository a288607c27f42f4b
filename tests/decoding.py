"""What the tests of replay share."""

import copy

import torch
from transformers import DynamicCache

import tiny
from hf_quant_ext import HqqExtConfig, summary
from hf_quant_ext.decode import remove

REPLAYED = "For the last token, 2 of 2 blocks were replayed in C."


def sharp(config=None, family="llama", dtype=torch.float32, **changes):
    """Weights large enough that attention is far from uniform, so that a wrong position or mask shows."""
    folder = tiny.source(family, **{"init_std" if family == "opt" else "initializer_range": 0.15}, **changes)
    return tiny.load(config or HqqExtConfig(effort="fast"), family, folder, dtype=dtype)


def as_written(model):
    twin = copy.deepcopy(model)
    remove(twin)
    return twin


def decode(model, cache=None, steps=4, rows=2, padded=False, forward=None, **options):
    """The logits of each step after a prompt of five tokens."""
    ids, cache = tiny.token_ids(rows, 5 + steps), DynamicCache(config=model.config) if cache is None else cache
    mask, logits = torch.ones_like(ids), []
    mask[0, :2] = not padded
    model(ids[:, :5], attention_mask=mask[:, :5], past_key_values=cache)
    for at in range(5, 5 + steps):
        given = {"attention_mask": mask[:, : at + 1], "past_key_values": cache, **options}
        logits.append((forward or model)(ids[:, at : at + 1], **given).logits)
    return torch.cat(logits, 1)


def note(model):
    return summary(model).notes[-1]


def block(model):
    return model.model.layers[1]
