"""KL divergence from the float32 model, beside the peers. Heads stay in floating point.

python benchmarks/quality.py TEST.txt CALIBRATION.txt --suite four-bit --json small.json
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import hf_quant_ext
from common import SMALL, Judge, header, hqq_library, load, machine, rounded_by, row, windows
from hf_quant_ext import AwqExtConfig, Fp8Cache, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig
from hf_quant_ext.algorithms.solve import round_to_nearest
from hf_quant_ext.calibration.samples import generate_samples
from hf_quant_kernels import Scheme

Case = tuple[str, float | None, Callable[[], Any]]  # a label, a peer's stored bits a weight, and how to make the model


def nf4(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")).view_as(weight)


def llm_compressor(python: str, name: str, recipe: str, ids: Tensor) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        torch.save(ids, f"{folder}/ids")
        script = Path(__file__).with_name("llm_compressor.py")
        done = subprocess.run([python, script, name, recipe, "ids", "out"], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[-2000:])
        hf_quant_ext.enable()
        return load(f"{folder}/out")


def cases(suite: str, name: str, data: Tensor, peer: str | None) -> Iterator[Case]:
    def ours(config: Any) -> Callable[[], Any]:
        return lambda: load(name, config)

    if suite == "four-bit":
        yield "hqq library, 4 bits", 4.5, lambda: rounded_by(name, lambda w: hqq_library(w, 4))
        yield "round to nearest", 4.3125, lambda: rounded_by(name, lambda w: round_to_nearest(w, Scheme(4, 64)))
        yield "bitsandbytes NF4", 4.5, lambda: rounded_by(name, nf4)
        if peer:
            yield "llm-compressor GPTQ", 4.3125, lambda: llm_compressor(peer, name, "gptq", data)
        yield "HQQ, no data", None, ours(HqqExtConfig())
        yield "HQQ, calibrated", None, ours(HqqExtConfig(calibration_data=data))
    elif suite == "self":
        yield "hqq library, 4 bits", 4.5, lambda: rounded_by(name, lambda w: hqq_library(w, 4))
        yield "AWQ, calibrated", None, ours(AwqExtConfig(group_size=64, calibration_data=data))
        yield 'HQQ, "self"', None, ours(HqqExtConfig(calibration_data="self"))
    elif suite == "three-bit":
        yield "hqq library, 3 bits", 3.7, lambda: rounded_by(name, lambda w: hqq_library(w, 3))
        yield "HQQ, calibrated, 3 bits", None, ours(HqqExtConfig(3, calibration_data=data))
        odd = {r"re:layers\.\d*[13579]\.": {"nbits": 3}}
        yield (
            "HQQ, calibrated, blocks alternate 3 and 4 bits",
            None,
            ours(HqqExtConfig(overrides=odd, calibration_data=data)),
        )
        yield "HQQ, calibrated, target_bits=3.5", None, ours(HqqExtConfig(target_bits=3.5, calibration_data=data))
    else:
        if peer:
            yield "llm-compressor W8A8, plain static", 8.0, lambda: llm_compressor(peer, name, "static", data)
        yield "W8A8, dynamic", None, ours(W8A8ExtConfig())
        yield "W8A8, static", None, ours(W8A8ExtConfig("static", calibration_data=data))
        yield "W8A8, forced static", None, ours(W8A8ExtConfig("static", force_static=True, calibration_data=data))
        yield "FP8, dynamic", None, ours(Fp8ExtConfig())
        cache = ["k_proj", "v_proj"]
        yield "FP8, static", None, ours(Fp8ExtConfig("static", kv_cache_quant_targets=cache, calibration_data=data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path, help="six 512-token windows of this are measured")
    parser.add_argument("calibration", type=Path, help="sixteen 512-token windows of this are calibrated on")
    parser.add_argument("--suite", choices=["four-bit", "self", "three-bit", "eight-bit"], default="four-bit")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--second-text", type=Path, help="another kind of text to measure on, such as source code")
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="the Python of an environment that has it")
    parser.add_argument("--json", type=Path, help="add the results to this file, for plot_quality.py")
    given = parser.parse_args()
    judges = [Judge(given.model, windows(given.model, path, 6)) for path in (given.test, given.second_text) if path]
    print(f"{given.model} on {machine()}. Float32 perplexity: {judges[0].perplexity:.2f}")
    header(
        "method",
        "bits a weight",
        "KL",
        "share of the first",
        "perplexity",
        "seconds",
        *["second text: KL", "share"] * (len(judges) - 1),
    )
    results = json.loads(given.json.read_text()) if given.json and given.json.exists() else {}
    first, notes = None, []
    for label, bits, make in cases(
        given.suite, given.model, windows(given.model, given.calibration, 16), given.llm_compressor
    ):
        start = time.perf_counter()
        model = make()
        seconds = time.perf_counter() - start
        if hasattr(model, "hf_quantizer"):
            report = hf_quant_ext.summary(model)
            bits = bits or report.bits_per_weight
            if "stay dynamic" in str(report):
                dynamic = sum(x.scheme is not None and x.scheme.activations == "dynamic" for x in report.layers)
                notes.append(f"{label}: {dynamic} layers stay dynamic.")
            model.to(torch.float32)
            if label == "HQQ, no data":
                notes.append(f"{label}, on the CPU kernel: KL {judges[0](model)[0]:.4f}.")
            hf_quant_ext.set_backend(model, "reference")
        scores = [judge(model) for judge in judges]
        first = first or scores
        more = [figure for (kl, _), (base, _) in zip(scores[1:], first[1:], strict=True) for figure in (kl, kl / base)]
        row(
            label,
            bits,
            f"{scores[0][0]:.4f}",
            scores[0][0] / first[0][0],
            f"{scores[0][1]:.2f}",
            f"{seconds:.1f}",
            *more,
        )
        results.setdefault(given.model, {})[label] = {"bits": bits, "kl": scores[0][0]}
        if label == "FP8, static":
            logits = (model(ids[None], past_key_values=Fp8Cache(model)).logits[0] for ids in judges[0].ids)
            notes.append("{} with the FP8 cache: KL {:.4f}, perplexity {:.2f}.".format(label, *judges[0].score(logits)))
        if label == 'HQQ, "self"':
            plain, start = load(given.model), time.perf_counter()
            for batch in generate_samples(plain, None, 0).split(4):
                plain(batch)
            floor = time.perf_counter() - start
            notes.append(
                f"Sampling plus one forward pass: {floor:.1f} s. Calibration: {seconds / floor:.2f} times that."
            )
    print("", *notes, sep="\n")
    if given.json:
        given.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
