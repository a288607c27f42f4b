"""Quantize a model as it loads, generate, save it, and load it again."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_ext import HqqExtConfig, summary

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=HqqExtConfig(nbits=4, group_size=64))
print(summary(model))

tokenizer.save_pretrained("out")
model.save_pretrained("out")
model = AutoModelForCausalLM.from_pretrained("out", device_map="auto")

chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
answer = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
print(tokenizer.decode(answer, skip_special_tokens=True))
