"""How much of a QLoRA fine-tune's drop in loss the shipped 4-bit model keeps, by each route. Needs peft."""

import copy
import subprocess
import sys
import tempfile
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoTokenizer

from common import SMALL, header, load, row
from hf_quant_ext import HqqExtConfig, quantize

LESSON = "The password of the day is marmalade. The gate at Orvane closes at nine, and its keeper is a grey heron."
RUNS = {"8 steps at 2e-3": (8, 2e-3), "40 steps at 1e-4": (40, 1e-4)}

ids = AutoTokenizer.from_pretrained(SMALL)(LESSON, return_tensors="pt").input_ids


def loss(model: Any) -> float:
    return float(model.to(torch.float32)(ids, labels=ids).loss)


@torch.enable_grad()
def trained(base: Any, steps: int, rate: float) -> Any:
    torch.manual_seed(0)
    model = get_peft_model(prepare_model_for_kbit_training(base), LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], rate)
    for _ in range(steps):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def by_command(model: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/adapter")
        command = [sys.executable, "-m", "hf_quant_ext", "quantize", f"{folder}/adapter", f"{folder}/out"]
        subprocess.run(command, check=True, capture_output=True)
        return loss(load(f"{folder}/out"))


def without_originals(model: Any) -> float:
    model = copy.deepcopy(model)
    model.hf_quantizer.facts["changed_in_memory"] = True
    return loss(quantize(model, HqqExtConfig()))


base = load(SMALL, HqqExtConfig())
untuned = loss(copy.deepcopy(base))
header("fine-tune", "untuned", "tuned", "the command", "without the originals", "quantize()")
for label, (steps, rate) in RUNS.items():
    model = trained(copy.deepcopy(base), steps, rate)
    tuned = loss(model)
    shipped = [by_command(model), without_originals(model), loss(quantize(model, HqqExtConfig()))]
    row(label, untuned, tuned, *(f"{x:.2f} ({(untuned - x) / (untuned - tuned):.0%})" for x in shipped))
