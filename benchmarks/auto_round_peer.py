"""Runs in AutoRound's own environment, for quality.py: MODEL TOKEN_IDS OUT. It saves the rounded weights as floats."""

import sys

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

name, tokens, out = sys.argv[1:]
ids = torch.load(tokens)
model, _ = AutoRound(
    AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    AutoTokenizer.from_pretrained(name),
    bits=4,
    group_size=64,
    sym=False,
    dataset=list(ids.split(1)),
    nsamples=len(ids),
    seqlen=ids.shape[1],
    batch_size=2,  # its default of 8 takes four times as long
    amp=False,
    device_map="cpu",
).quantize()
vars(model.config).pop("quantization_config", None)
plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
plain.load_state_dict({key: model.state_dict()[key] for key in plain.state_dict()})
plain.save_pretrained(out)
