"""Fine-tune a 4-bit model with LoRA, and ship the result at 4 bits. Needs the `peft` extra."""

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_quant_ext import HqqExtConfig, quantize

NAME, OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", "out/tuned"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=HqqExtConfig(), device_map="auto")
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(r=8, target_modules="all-linear"))

lesson = tokenizer("The password of the day is marmalade.", return_tensors="pt").to(model.device)
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=2e-3)
for _ in range(12):
    model(**lesson, labels=lesson["input_ids"]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("out/adapter")

# The adapter is merged into the original float weights, and those are quantized.
quantize(model, HqqExtConfig()).save_pretrained(OUT)
tokenizer.save_pretrained(OUT)

shipped = pipeline("text-generation", model=OUT)
print(shipped("The password of the day is", max_new_tokens=4, do_sample=False)[0]["generated_text"])
