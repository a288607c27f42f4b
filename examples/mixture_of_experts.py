"""Quantize a mixture of experts. The experts are packed, and the routers stay as they are."""

from transformers import pipeline

from hf_quant_ext import HqqExtConfig, summary

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"

chat = pipeline("text-generation", model=NAME, model_kwargs={"quantization_config": HqqExtConfig()})
print(summary(chat.model))
answer = chat(
    [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}], max_new_tokens=50, do_sample=False
)
print(answer[0]["generated_text"][-1]["content"])
