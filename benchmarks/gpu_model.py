"""Quantizes whole models on this GPU, and times plain `generate` beside bf16: eager, and compiled with a static cache.

The weights are random, so it needs no network, but 25 GB of temporary disk and a GPU of 40 GB. Each stage has a process
of its own, so that one that fails or runs late costs only its own figures. With --tiny it runs on a CPU, which only
shows that the script works.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from common import gpu_machine, header, load, row
from hf_quant_ext import HqqExtConfig, summary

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
PROMPT, NEW_TOKENS, CALIBRATED_BLOCKS = 128, 64, 2


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def write(settings: dict[str, Any], folder: Path) -> None:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder, max_shard_size="5GB")


class Clock:
    """A streamer that notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_a_second(models: list[Any], **options: Any) -> list[float]:
    """The median of alternating rounds, after one to compile. Their first tokens, which record graphs, are cut."""
    prompt = torch.randint(3, 250, (1, PROMPT), generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def speed(model: Any) -> float:
        model.generate(prompt, max_new_tokens=NEW_TOKENS + 8, do_sample=False, streamer=(clock := Clock()), **options)
        return NEW_TOKENS / (clock.times[-1] - clock.times[-1 - NEW_TOKENS])

    rounds = [[speed(model) for model in models] for _ in range(4)][1:]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def generation(folder: Path) -> Iterator[tuple[Any, ...]]:
    plain, loading = timed(lambda: load(str(folder), device_map=DEVICE))
    ours, quantizing = timed(lambda: load(str(folder), HqqExtConfig(effort="fast"), device_map=DEVICE))
    kernels = {layer.kernel for layer in summary(ours).layers if layer.scheme}
    if DEVICE == "cuda" and kernels != {"triton"}:
        raise RuntimeError(f"the layers run on {kernels}")
    yield "load, s", loading, quantizing, ""
    yield "size, GB", plain.get_memory_footprint() / 1e9, ours.get_memory_footprint() / 1e9, ""
    # On a GPU, transformers compiles the decoding step into CUDA graphs when the cache is static.
    for label, options in (("eager", {}), ("compiled", {"cache_implementation": "static"})):
        base, own = tokens_a_second([plain, ours], **options)
        yield f"{label}, tokens/s", base, own, own / base


def calibration(folder: Path) -> Iterator[tuple[Any, ...]]:
    data = torch.randint(3, 250, (32, 512 if DEVICE == "cuda" else 32), generator=torch.Generator().manual_seed(0))
    config = HqqExtConfig(calibration_data=data)
    _, seconds = timed(lambda: load(str(folder), config, device_map="auto", num_hidden_layers=CALIBRATED_BLOCKS))
    yield f"load and calibrate {CALIBRATED_BLOCKS} blocks, s", "", seconds, ""
    if DEVICE == "cuda":
        yield "its peak, GB", "", torch.cuda.max_memory_allocated() / 1e9, ""


STAGES = {"generation": generation, "calibration": calibration}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", choices=MODELS, help="one model")
    parser.add_argument("--minutes", type=float, default=7.5, help="what is unfinished after this long is stopped")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    given, start = parser.parse_args(), time.monotonic()
    warnings.filterwarnings("error", ".*Using .* instead")  # a fallback must not be timed as the kernel
    if given.stage:
        name, stage, folder = json.loads(given.stage)
        for label, *cells in STAGES[stage](Path(folder)):
            row(f"{name}: {label}", *cells)
        return
    if DEVICE != "cuda" and not given.tiny:
        sys.exit("This benchmark needs a CUDA or ROCm GPU.")
    print(gpu_machine())
    header("", "bf16", "ours", "ratio")
    failed = False
    for name in [given.only] if given.only else MODELS:
        with tempfile.TemporaryDirectory() as folder:
            write(MODELS[name] | (TINY | (TINY_MOE if name == "MoE" else {}) if given.tiny else {}), Path(folder))
            torch.cuda.empty_cache()
            for stage in STAGES:
                command = [sys.executable, __file__, "--stage", json.dumps([name, stage, folder])]
                try:
                    subprocess.run(command, check=True, timeout=max(0, start + 60 * given.minutes - time.monotonic()))
                except subprocess.SubprocessError as error:
                    row(
                        f"{name}: {stage}",
                        "ran out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed",
                    )
                    failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
