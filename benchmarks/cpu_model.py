"""Decoding and prefill on the CPU, beside the peers, on the same threads. Rounds alternate, and the median counts.

llama.cpp must be built for this processor: CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python gguf
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common import LARGE, WINDOW, Judge, header, linears, load, machine, row, seconds, windows
from cpu_layer import bandwidth
from hf_quant_ext import Fp4ExtConfig, HqqExtConfig, TrellisExtConfig, W8A8ExtConfig, decode
from hf_quant_ext.evaluation.language import decode_speed

PREFILL, PROMPT, DECODED = 256, 16, 24
ALL = (
    "bf16",
    "fp32",
    "llama.cpp",
    "ours",
    "ours-compiled",
    "ours-no-replay",
    "ours-float-head",
    "ours-w8a8",
    "ours-nvfp4",
    "ours-mxfp4",
    "ours-rotated",
    "ours-trellis",
    "torch-int4",
    "bitsandbytes",
    "hqq",
)
SLOW = ("fp32", "torch-int4", "bitsandbytes", "hqq")  # one short round is enough to place these
SAVED = {
    "ours-nvfp4": Fp4ExtConfig,
    "ours-mxfp4": partial(Fp4ExtConfig, "mxfp4"),
    "ours-rotated": partial(HqqExtConfig, rotate=True),
    "ours-trellis": TrellisExtConfig,
}


class Runner(NamedTuple):
    bytes: int
    decode: Callable[[Tensor, int], float]
    prefill: Callable[[Tensor], Any]
    logits: Callable[[Tensor], Tensor]


class TorchInt4(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups = weight.float().unflatten(1, (-1, 64))
        low = groups.amin(2, keepdim=True)
        scale = ((groups.amax(2, keepdim=True) - low) / 15).clamp(min=1e-8)
        codes = ((groups - low) / scale).round().int().flatten(1)
        self.register_buffer("codes", torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1))
        self.register_buffer("grids", torch.cat([scale, low + 8 * scale], 2).transpose(0, 1).contiguous().bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x.flatten(0, -2), self.codes, 64, self.grids).unflatten(
            0, x.shape[:-1]
        )


def hqq_layer(layer: nn.Linear) -> nn.Module:
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    config = BaseQuantizeConfig(4, 64)
    config["weight_quant_params"]["optimize"] = False  # minutes of solving that do not change its speed
    return HQQLinear(layer, config, compute_dtype=torch.bfloat16, device="cpu")


def make(kind: str, name: str, folder: Path, length: int, sequences: int = 1) -> Runner:
    if kind == "llama.cpp":
        from llama_cpp_peer import Peer

        peer = Peer(name, folder, max(length, WINDOW), sequences)
        return Runner(
            peer.bytes,
            peer.decode_speed,
            lambda ids: peer.logits([ids.tolist()]),
            lambda ids: torch.tensor(peer.logits([ids.tolist()], every=True)),
        )
    if kind in ("ours", "ours-compiled", "ours-no-replay"):
        if not (folder / "ours").exists():
            load(name, HqqExtConfig(lm_head_bits=8, effort="fast")).save_pretrained(folder / "ours")
        model = load(str(folder / "ours"))
        if kind == "ours-no-replay":
            decode.remove(model)
    elif kind in SAVED:
        load(name, SAVED[kind](lm_head_bits=8, effort="fast")).save_pretrained(folder / kind)
        model = load(str(folder / kind))
    elif kind.startswith("ours"):
        model = load(name, W8A8ExtConfig() if kind == "ours-w8a8" else HqqExtConfig(effort="fast"))
    elif kind == "bitsandbytes":
        from transformers import BitsAndBytesConfig

        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
        model = load(name, config, device_map="cpu")
    else:
        model = load(name, dtype=torch.float32 if kind == "fp32" else torch.bfloat16)
        for parent, attribute, layer in linears(model) if kind in ("torch-int4", "hqq") else ():
            setattr(parent, attribute, hqq_layer(layer) if kind == "hqq" else TorchInt4(layer.weight))
    if kind == "ours-compiled":
        from transformers import CompileConfig

        compiling = CompileConfig(fullgraph=True, mode="default")
        compiling._compile_all_devices = True
        model.generation_config.update(cache_implementation="static", max_cache_len=length, compile_config=compiling)
    tensors = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values() if isinstance(tensor, Tensor)}
    return Runner(
        sum(tensors.values()),
        lambda prompt, tokens: decode_speed(model, prompt, tokens),
        lambda ids: model(ids[None], logits_to_keep=1),
        lambda ids: model(ids[None]).logits[0],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="gives the prompts, and one 512-token window for KL")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--only", nargs="+", choices=ALL, default=ALL)
    parser.add_argument("--prompt", type=int, default=PROMPT, help="tokens before those whose decoding is timed")
    parser.add_argument("--sequences", type=int, default=1, help="decoded at once, each after a prompt of its own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    judge, speed = Judge(given.model, windows(given.model, given.text, 1)), bandwidth()
    shapes = [weight.shape for weight in load(given.model).parameters()]
    weights, has_experts = sum(shape.numel() for shape in shapes), any(len(shape) == 3 for shape in shapes)
    ids, total = judge.ids[0], given.sequences * given.prompt
    prompts = windows(given.model, given.text, -(-total // WINDOW)).flatten()[:total].view(given.sequences, -1)
    figures: dict[str, tuple[list[float], list[float]]] = {kind: ([], []) for kind in given.only}
    facts = {}

    def measure(kind: str, runner: Runner) -> None:
        figures[kind][0].append(runner.decode(prompts, 3 if kind in SLOW else DECODED))
        figures[kind][1].append(PREFILL / seconds(runner.prefill, ids[:PREFILL]))

    with tempfile.TemporaryDirectory() as folder:
        runners = {}
        for kind in given.only:
            runner = make(kind, given.model, Path(folder), given.prompt + 2 * DECODED, given.sequences)
            facts[kind] = runner.bytes, judge.score([runner.logits(ids)])[0]  # which also warms it up
            if kind in SLOW:
                measure(kind, runner)
            else:
                runners[kind] = runner
        for _ in range(given.rounds):
            speed = max(speed, bandwidth())
            for kind, runner in runners.items():
                measure(kind, runner)
        print(f"{given.model} on {machine()}. Memory reads at {speed:.1f} GB/s.")
        header("", "bytes a weight", "KL", "decode, tokens/s", "share of bandwidth", f"prefill of {PREFILL}, tokens/s")
        medians = {kind: [statistics.median(found) for found in pair] for kind, pair in figures.items()}
        for kind, (decoding, prefill) in medians.items():
            size, kl = facts[kind]
            share = "" if has_experts else f"{size * decoding / 1e9 / speed:.0%}"  # a token reads only some of them
            row(kind, size / weights, f"{kl:.3f}", decoding * given.sequences, share, f"{prefill:.0f}")
        for label, source in {"bf16": given.model, "ours": f"{folder}/ours"}.items() if "ours" in runners else ():
            times = [seconds(lambda s: load(s)(ids[None, :PROMPT], logits_to_keep=1), source) for _ in range(3)]
            print(f"Loading {label} to its first token: {statistics.median(times):.2f} s")
    if given.plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 3.5), layout="constrained")
        for column, (axes, title) in enumerate(
            zip(figure.subplots(1, 2, sharey=True), ("decode", "prefill"), strict=True)
        ):
            colours = ["C0" if kind.startswith("ours") else "0.6" for kind in medians]
            axes.bar_label(
                axes.barh(list(medians), [pair[column] for pair in medians.values()], color=colours), fmt="%.3g"
            )
            axes.set(xlabel=f"{title}, tokens a second", xmargin=0.12)
        figure.suptitle(given.model.split("/")[-1])
        figure.savefig(given.plot, dpi=90)


if __name__ == "__main__":
    main()
