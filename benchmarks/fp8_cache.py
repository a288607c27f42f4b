"""What an FP8 cache costs and saves at the end of a long text, beside the 16-bit one, on a CPU."""

import argparse
import statistics
from pathlib import Path

import torch
from transformers import DynamicCache

from common import MEDIUM, WINDOW, header, load, machine, row, seconds, windows
from hf_quant_ext import Fp8Cache, HqqExtConfig, summary
from hf_quant_ext.algorithms.divergence import kl_divergence

SCORED, DECODED, ROUNDS = 1000, 16, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--tokens", type=int, default=4000)
    given = parser.parse_args()
    ids = windows(given.model, given.text, -(-given.tokens // WINDOW)).flatten()[None, : given.tokens]
    exact = load(given.model, dtype=torch.float32)(ids, logits_to_keep=SCORED).logits[0]
    config = HqqExtConfig(effort="fast", lm_head_bits=8, kv_cache_quant_targets=["k_proj", "v_proj"])
    model = load(given.model, config)
    caches = {"16 bits": DynamicCache(config=model.config), "FP8": Fp8Cache(model)}
    logits = {
        name: model(ids, past_key_values=x, logits_to_keep=SCORED).logits[0].float() for name, x in caches.items()
    }
    sizes = {name: sum(x.keys.nbytes + x.values.nbytes for x in cache.layers) for name, cache in caches.items()}
    speeds: dict[str, list[float]] = {name: [] for name in caches}

    def decode(cache: DynamicCache) -> None:
        for token in ids[0, :DECODED]:
            model(token.view(1, 1), past_key_values=cache)

    for _ in range(ROUNDS):
        for name, cache in caches.items():
            speeds[name].append(DECODED / seconds(decode, cache))
    print(f"{given.model} on {machine()}. {summary(model).notes[-1]} KL is over the last {SCORED} tokens.")
    header("cache", "MB", "KL from the float model", "KL from 16 bits", "decode, tokens/s")
    for name in caches:
        divergences = (float(kl_divergence(base, logits[name]).mean()) for base in (exact, logits["16 bits"]))
        row(name, sizes[name] / 1e6, *divergences, statistics.median(speeds[name]))


if __name__ == "__main__":
    main()
