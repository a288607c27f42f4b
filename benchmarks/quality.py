"""KL divergence from the float32 model on several texts, beside the peers. The first case is the one to divide by.

python benchmarks/quality.py CALIBRATION.txt TEST.txt CODE.py CHATS.jsonl --cases hqq nf4 default --json results.json
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer

import hf_quant_ext
from common import SMALL, Judge, header, hqq_library, load, machine, rounded_by, row, windows
from hf_quant_ext import Fp4ExtConfig, Fp8Cache, Fp8ExtConfig, HqqExtConfig, TrellisExtConfig, W8A8ExtConfig


class Case(NamedTuple):
    label: str
    make: Callable[[], Any]
    bits: float | None = None  # a peer's, for each quantized weight


def nf4(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")).view_as(weight)


def plain_nvfp4(weight: Tensor) -> Tensor:
    """As llm-compressor's NVFP4A16 rounds with no data, by compressed-tensors' own functions."""
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, groups = preset_name_to_scheme("NVFP4A16", []).weights, weight.unflatten(1, (-1, 16))
    overall = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, global_scale=overall)
    return fake_quantize(weight, scales, zeros, arguments, global_scale=overall)


def peer_cases(given: argparse.Namespace, data: Tensor) -> dict[str, Case]:
    name = given.model

    def elsewhere(python: str, script: str, *recipe: str) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            torch.save(data, f"{folder}/ids")
            command = [python, Path(__file__).with_name(script), name, *recipe, "ids", "out"]
            if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
                raise RuntimeError(done.stderr[-2000:])
            hf_quant_ext.enable()
            return load(f"{folder}/out")

    def llm_compressor(recipe: str) -> Callable[[], Any]:
        return lambda: elsewhere(given.llm_compressor, "llm_compressor.py", recipe)

    def llama_cpp(kind: str, text: Tensor | None) -> Any:
        from llama_cpp_files import rounded

        return rounded(
            load(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name), given.llama_cpp, kind, text
        )

    return {
        "hqq": Case("hqq library", lambda: rounded_by(name, lambda weight: hqq_library(weight, 4)), 4.5),
        "hqq-3": Case("hqq library, 3 bits", lambda: rounded_by(name, lambda weight: hqq_library(weight, 3)), 3.7),
        "nf4": Case("bitsandbytes NF4", lambda: rounded_by(name, nf4), 4.5),
        "plain-nvfp4": Case("round-to-nearest NVFP4", lambda: rounded_by(name, plain_nvfp4), 4.5),
        "gptq": Case("llm-compressor GPTQ", llm_compressor("gptq"), 4.3125),
        "plain-static": Case("llm-compressor W8A8, static", llm_compressor("static"), 8.0),
        "auto-round": Case("AutoRound", lambda: elsewhere(given.auto_round, "auto_round_peer.py"), 4.3125),
        "iq4_nl": Case("llama.cpp IQ4_NL", lambda: llama_cpp("IQ4_NL", data), 4.5),
        "q4_0": Case("llama.cpp Q4_0", lambda: llama_cpp("Q4_0", None), 4.5),
    }


def our_cases(given: argparse.Namespace, data: Tensor) -> dict[str, Case]:
    cache = ["k_proj", "v_proj"]
    configs = {
        "fast": HqqExtConfig(effort="fast"),
        "default": HqqExtConfig(),
        "best": HqqExtConfig(effort="best"),
        "self": HqqExtConfig(calibration_data="self"),
        "builtin": HqqExtConfig(calibration_data="builtin"),
        "calibrated": HqqExtConfig(calibration_data=data),
        **{f"default-{bits}": HqqExtConfig(bits) for bits in (2, 3, 5, 6)},
        "rotated": HqqExtConfig(rotate=True),
        "rotated-3": HqqExtConfig(3, rotate=True),
        "rotated-fast": HqqExtConfig(rotate=True, effort="fast"),
        **{f"trellis-{bits}": TrellisExtConfig(bits) for bits in (2, 3, 4)},
        "trellis-3-fast": TrellisExtConfig(effort="fast"),
        "trellis-3-best": TrellisExtConfig(effort="best"),
        "trellis-2.5": TrellisExtConfig(target_bits=2.5, calibration_data="builtin"),
        "best-3": HqqExtConfig(3, effort="best"),
        "calibrated-3": HqqExtConfig(3, calibration_data=data),
        "target-3.5": HqqExtConfig(target_bits=3.5, calibration_data=data),
        "fast-3": HqqExtConfig(3, effort="fast", calibration_data=data),
        "fast-3.5": HqqExtConfig(target_bits=3.5, effort="fast", calibration_data=data),
        "nvfp4": Fp4ExtConfig(),
        "nvfp4-fast": Fp4ExtConfig(effort="fast"),
        "nvfp4-rotated": Fp4ExtConfig(rotate=True),
        "mxfp4": Fp4ExtConfig("mxfp4"),
        "w8a8": W8A8ExtConfig(),
        "w8a8-rotated": W8A8ExtConfig(rotate=True),
        "w8a8-builtin": W8A8ExtConfig(calibration_data="builtin"),
        "w8a8-static": W8A8ExtConfig("static", calibration_data=data),
        "w8a8-forced": W8A8ExtConfig("static", force_static=True, calibration_data=data),
        "fp8": Fp8ExtConfig(),
        "fp8-static": Fp8ExtConfig("static", kv_cache_quant_targets=cache, calibration_data=data),
    }
    cases = {
        key: Case(f"ours, {key}", lambda config=config: load(given.model, config)) for key, config in configs.items()
    }
    return cases | {folder: Case(f"ours, {folder}", lambda folder=folder: load(folder)) for folder in given.saved}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="the cases that take data get sixteen 512-token windows of this")
    parser.add_argument("texts", type=Path, nargs="+", help="to measure on; a .jsonl file holds chats")
    parser.add_argument("--cases", nargs="*", default=["hqq", "nf4", "fast", "default"], help="see this file for all")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--windows", type=int, default=6, help="of 512 tokens, from each text")
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--auto-round", metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="with llama-imatrix and llama-quantize")
    parser.add_argument("--saved", nargs="+", default=[], metavar="FOLDER", help="checkpoints to measure too")
    parser.add_argument("--json", type=Path, help="add the results to this file, for plot_quality.py")
    return parser.parse_args()


def runnable(model: Any) -> Any:
    """In float32, so that only the quantization differs from the float model."""
    if not hasattr(model, "hf_quantizer"):
        return model
    hf_quant_ext.set_backend(model.to(torch.float32), "reference")
    rounds_activations = any(
        layer.scheme and layer.scheme.rounds_inputs for layer in hf_quant_ext.summary(model).layers
    )
    return model if rounds_activations else model.dequantize(torch.float32)


def main() -> None:
    given = arguments()
    data = windows(given.model, given.calibration, 16)
    cases = peer_cases(given, data) | our_cases(given, data)
    chosen = {key: cases[key] for key in (*given.cases, *given.saved)}
    judges = [Judge(given.model, windows(given.model, path, given.windows)) for path in given.texts]
    print(f"{given.model} on {machine()}. Float32 perplexity on the first text: {judges[0].perplexity:.2f}")
    header("method", "bits a weight", "seconds", "perplexity", *(f"{path.name}: KL (share)" for path in given.texts))
    results = json.loads(given.json.read_text()) if given.json and given.json.exists() else {}
    first, notes = None, []
    for key, (label, make, bits) in chosen.items():
        start = time.perf_counter()
        model = make()
        seconds = time.perf_counter() - start
        if bits is None:
            report = hf_quant_ext.summary(model)
            bits, notes = report.bits_per_weight, [*notes, *(f"{label}: {note}" for note in report.notes)]
        if key == "default" and given.model == SMALL:
            notes.append(f"{label}, on the CPU kernel: KL {judges[0](model.to(torch.float32))[0]:.4f}.")
        model = runnable(model)
        scores = [judge(model) for judge in judges]
        first = first or scores
        shares = [f"{kl:.4f} ({kl / base:.3f})" for (kl, _), (base, _) in zip(scores, first, strict=True)]
        row(label, bits, f"{seconds:.0f}", f"{scores[0][1]:.2f}", *shares)
        if key == "fp8-static":
            logits = (model(ids[None], past_key_values=Fp8Cache(model)).logits[0] for ids in judges[0].ids)
            notes.append("{} with the FP8 cache: KL {:.4f}, perplexity {:.2f}.".format(label, *judges[0].score(logits)))
        del model
        results.setdefault(given.model, {})[label] = {"bits": bits, "kl": [kl for kl, _ in scores]}
        if given.json:
            given.json.write_text(json.dumps(results))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
