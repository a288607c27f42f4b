"""Times plain `generate` on whole models on this GPU, beside bf16 eager and compiled, and then the default's solver.

The weights are random, so it needs no network, but 20 GB of temporary disk and a GPU of 40 GB. Each stage has a process
of its own, so that one that fails or runs late costs only its own figures. With --tiny it runs on a CPU, which only
shows that the script works.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from common import byte_tokenizer, gpu_machine, header, load, row
from hf_quant_ext import HqqExtConfig, quantize, summary

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "Llama-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        **dict(zip(SIZES, (4096, 14336, 32, 32, 8), strict=True)),
    },
    # Qwen3-30B-A3B's blocks, but 4 of its 48.
    "MoE": {"model_type": "qwen3_moe", "vocab_size": 32000, "head_dim": 128, "num_experts": 128}
    | {"num_experts_per_tok": 8, "moe_intermediate_size": 768, **dict(zip(SIZES, (2048, 6144, 4, 32, 4), strict=True))},
}
TINY = dict(zip(SIZES, (64, 128, 2, 4, 2), strict=True)) | {"vocab_size": 256, "head_dim": 16}
TINY_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
PROMPT, FIRST_TOKENS = 128, 8

Rows = Iterator[tuple[str, float]]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def random_model(settings: dict[str, Any]) -> Any:
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16).eval()


class Discarding:
    """A streamer, which makes the host wait for each token."""

    def put(self, tokens: torch.Tensor) -> None:
        pass

    def end(self) -> None:
        pass


def generate(model: Any, sequences: int, tokens: int, **options: Any) -> float:
    """Seconds, with the prompt's."""
    ids = torch.randint(3, 250, (sequences, PROMPT), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "pad_token_id": 0} | options
    return timed(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **settings))[1]


def tokens_a_second(model: Any, sequences: int, tokens: int = 256, **options: Any) -> float:
    """Of all sequences together: a long call less a short one. The median of three rounds, after one to warm up."""

    def speed() -> float:
        long, short = (generate(model, sequences, FIRST_TOKENS + more, **options) for more in (tokens, 0))
        return sequences * tokens / (long - short)

    return statistics.median([speed() for _ in range(4)][1:])


def ours(settings: dict[str, Any]) -> Rows:
    model = quantize(random_model(settings), HqqExtConfig(effort="fast"))  # effort changes no speed
    yield "size, GB", model.get_memory_footprint() / 1e9
    yield "the first call, of 64 tokens, s", generate(model, 1, 64)
    for sequences in (1, 16):
        yield f"tokens/s for {sequences}", tokens_a_second(model, sequences)
        if DEVICE == "cuda" and "replayed as a CUDA graph" not in (note := summary(model).notes[-1]):
            raise RuntimeError(note)
    yield "tokens/s for 1, sampled", tokens_a_second(model, 1, do_sample=True, top_p=0.9)
    yield "tokens/s for 1, streamed", tokens_a_second(model, 1, streamer=Discarding())


def bf16(settings: dict[str, Any]) -> Rows:
    model = random_model(settings)
    yield "size, GB", model.get_memory_footprint() / 1e9
    yield "tokens/s for 1, eager", tokens_a_second(model, 1, tokens=16)
    # On a GPU, transformers compiles the decoding step into CUDA graphs when the cache is static.
    static = {"cache_implementation": "static", "max_cache_len": PROMPT + FIRST_TOKENS + 256}
    yield "the first compiled call, of 64 tokens, s", generate(model, 1, 64, **static)
    yield "tokens/s for 1, compiled", tokens_a_second(model, 1, **static)


def default_call(settings: dict[str, Any]) -> Rows:
    """With a tokenizer of bytes, since without one the default would not calibrate."""
    with tempfile.TemporaryDirectory() as folder:
        random_model(settings).save_pretrained(folder, max_shard_size="5GB")
        byte_tokenizer().save_pretrained(folder)
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        model, seconds = timed(lambda: load(folder, HqqExtConfig(), device_map="auto"))
    if not any(note.startswith("Calibrated on") for note in summary(model).notes):
        raise RuntimeError(f"it did not calibrate: {summary(model).notes}")
    yield "load and calibrate, s", seconds
    if DEVICE == "cuda":
        yield "peak, GB", torch.cuda.max_memory_allocated() / 1e9


# The most telling first.
STAGES = {
    "Llama-8B, ours": ("Llama-8B", ours),
    "Llama-8B, bf16": ("Llama-8B", bf16),
    "MoE, ours": ("MoE", ours),
    "MoE, bf16": ("MoE", bf16),
    "Llama-8B, the default call": ("Llama-8B", default_call),
}


def run_stage(stage: str, is_tiny: bool) -> None:
    warnings.filterwarnings("error", ".*Using .* instead")  # a fallback must not be timed as the kernel
    name, measure = STAGES[stage]
    for label, value in measure(MODELS[name] | (TINY | (TINY_MOE if name == "MoE" else {}) if is_tiny else {})):
        row(stage, label, f"{value:.4g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", choices=STAGES, help="one stage, in this process")
    parser.add_argument("--minutes", type=float, default=8.5, help="what is unfinished after this long is stopped")
    given, start = parser.parse_args(), time.monotonic()
    if DEVICE != "cuda" and not given.tiny:
        sys.exit("This benchmark needs a CUDA or ROCm GPU.")
    if given.only:
        return run_stage(given.only, given.tiny)
    print(gpu_machine())
    header("stage", "figure", "value")
    failed = False
    for stage in STAGES:
        command = [sys.executable, __file__, "--only", stage, *["--tiny"] * given.tiny]
        try:
            subprocess.run(command, check=True, timeout=max(0, start + 60 * given.minutes - time.monotonic()))
        except subprocess.SubprocessError as error:
            row(stage, "ran out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed", "")
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
