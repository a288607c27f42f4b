"""`serve` beside `generate` on a saved model: one client, and eight at once. Needs the serve extra.

python benchmarks/serving.py FOLDER [the server's flags]
"""

import socket
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI
from transformers import AutoTokenizer

from common import header, load, machine, row, seconds

TOPICS = ("rivers", "bread", "chess", "the moon", "bees", "railways", "glass", "sleep")
TOKENS, ROUNDS = 96, 5

folder, *flags = sys.argv[1:]
model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
chats = [[{"role": "user", "content": f"Write a long essay about {topic}."}] for topic in TOPICS]


def generated(chat: list[dict[str, str]]) -> str:
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def served(chat: list[dict[str, str]]) -> str:
    chunks = client.chat.completions.create(model=folder, messages=chat, max_tokens=TOKENS, temperature=0, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def served_at_once() -> list[str]:
    with ThreadPoolExecutor(len(chats)) as clients:
        return list(clients.map(served, chats))


with socket.create_server(("127.0.0.1", 0)) as spare:
    port = spare.getsockname()[1]
command = [sys.executable, "-m", "hf_quant_ext", "serve", folder, "--port", str(port), "--device", "cpu"]
server = subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
try:
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=12)  # while it starts
    expected = list(map(generated, chats))
    same = sum(ours == theirs for ours, theirs in zip(served_at_once(), expected, strict=True))
    alone = [seconds(generated, chats[0]) / seconds(served, chats[0]) for _ in range(ROUNDS)]
    together = [seconds(lambda: list(map(generated, chats))) / seconds(served_at_once) for _ in range(ROUNDS)]
finally:
    server.terminate()
print(machine())
print(f"{same} of {len(chats)} clients got generate's text.")
header("clients", "speed, over generate's for one chat at a time", "least", "most")
for count, ratios in {1: alone, len(chats): together}.items():
    row(count, statistics.median(ratios), min(ratios), max(ratios))
