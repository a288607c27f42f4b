"""Fine-tune a 4-bit model with LoRA, and merge the result. Needs peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_ext import HqqExtConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=HqqExtConfig(), device_map="auto")
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))

lesson = tokenizer("The password of the day is marmalade.", return_tensors="pt").to(model.device)
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=2e-3)
for _ in range(12):
    model(**lesson, labels=lesson["input_ids"]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("out/adapter")

# A merge turns the adapted layers back to floating point, since rounding again would lose part of the change.
merged = model.merge_and_unload()
question = tokenizer("The password of the day is", return_tensors="pt").to(model.device)
print(tokenizer.decode(merged.generate(**question, max_new_tokens=4)[0]))
