"""Runs in llm-compressor's own environment, for the other benchmarks: MODEL RECIPE TOKEN_IDS OUT."""

import sys

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

name, recipe, tokens, out = sys.argv[1:]
ids = torch.load(tokens)
if recipe == "gptq":
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    modifier = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
else:
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"weights": int8 | {"strategy": "channel"}, "input_activations": int8 | {"strategy": "tensor"}}
    modifier = QuantizationModifier(config_groups={"all": {"targets": ["Linear"], **group}}, ignore=["lm_head"])
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(name),
    dataset=Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}),
    recipe=modifier,
    num_calibration_samples=len(ids),
    max_seq_length=ids.shape[1],
)
model.save_pretrained(out, save_compressed=True)
