"""Checks every Triton kernel against the reference on this GPU, then times it beside the peers. Needs no network.

With TRITON_INTERPRET=1 and --tiny it runs on a CPU, which only shows that the script works.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hf_quant_kernels as kernels
from common import header, row
from hf_quant_kernels import Scheme
from hf_quant_kernels.selfcheck import TOLERANCE, disagreement, random_weight
from hf_quant_kernels.triton import TritonKernel, plans, tuning

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FOUR_BIT = Scheme(4, 128)
INT8, FP8 = (Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8"))
LLAMA_8B_BLOCK = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
# Each timing cycles through this many copies of a weight, which together exceed the GPU's cache.
COPIES = 6

Layer = Callable[[Tensor], Tensor]


def check(tiny: bool) -> bool:
    others = [
        *(Scheme(bits, 64) for bits in (1, 2, 3)),
        Scheme(8, 64, 1, "none"),
        Scheme(4, 64, 1, "float"),
        Scheme(4, 8, 0),
    ]
    others += [INT8, INT8._replace(activations="static"), FP8, FP8._replace(group_size=128, shared_rows=128)]
    cases = [(FOUR_BIT, dtype) for dtype in (torch.float16, torch.float32, torch.bfloat16)]
    cases = cases[:1] if tiny else cases + [(scheme, torch.bfloat16) for scheme in others]
    faults = [fault for scheme, dtype in cases if (fault := disagreement(TritonKernel(), scheme, dtype, DEVICE))]
    print(f"{len(cases) - len(faults)} of {len(cases)} schemes agree with the reference.", *faults, sep="\n")
    return not faults


def half(shape: tuple[int, int]) -> Layer:
    weight = torch.randn(shape, device=DEVICE, dtype=torch.float16)
    return lambda x: F.linear(x, weight)


def ours(scheme: Scheme) -> Callable[[tuple[int, int]], Layer]:
    made: dict[tuple[int, int], Any] = {}

    def make(shape: tuple[int, int]) -> Layer:
        if shape not in made:
            made[shape] = random_weight(shape, scheme, torch.float16).to(DEVICE)
            for count in (1, 16, 200):  # on the timed shapes, whose tiles differ from those in `check`
                x = torch.randn(count, shape[1], device=DEVICE, dtype=torch.float16)
                found, expected = (
                    kernels.linear(x, made[shape], backend=name).float() for name in ("triton", "reference")
                )
                if not (found - expected).norm() < TOLERANCE * expected.norm():
                    raise RuntimeError(f"it differs from the reference at {shape} on {count} rows")
        weight = made[shape].map(Tensor.clone)
        return lambda x: kernels.linear(x, weight, backend="triton")

    return make


def torch_int4(shape: tuple[int, int]) -> Layer:
    nibbles = torch.randint(256, (shape[0], shape[1] // 2), device=DEVICE, dtype=torch.uint8)
    codes = torch.ops.aten._convert_weight_to_int4pack(nibbles, 8)
    grids = torch.rand(shape[1] // 128, shape[0], 2, device=DEVICE, dtype=torch.bfloat16)
    return lambda x: torch.ops.aten._weight_int4pack_mm(x.view(torch.bfloat16), codes, 128, grids)  # timed, not read


def gemlite_layer(shape: tuple[int, int]) -> Layer:
    import gemlite

    layer = gemlite.GemLiteLinear(4, 128, shape[1], shape[0], gemlite.DType.FP16, gemlite.DType.FP16)
    scales, zeros = torch.rand(2, shape[0], shape[1] // 128, device=DEVICE, dtype=torch.float16)
    layer.pack(torch.randint(16, shape, device=DEVICE, dtype=torch.uint8), scales, zeros, None)
    return layer


def timed(make: Callable[[tuple[int, int]], Layer], shapes: list[tuple[int, int]], counts: list[int]) -> list[float]:
    layers, times = [(make(shape), shape[1]) for shape in shapes], []
    for count in counts:
        inputs = {width: torch.randn(count, width, device=DEVICE, dtype=torch.float16) for _, width in shapes}

        def run(inputs: dict[int, Tensor] = inputs) -> list[Tensor]:
            return [layer(inputs[width]) for layer, width in layers]

        run()
        times.append(tuning.seconds(run, DEVICE))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--tune", action="store_true", help="first tune the 4-bit layers, and save the tiles")
    given = parser.parse_args()
    tiny = given.tiny
    if DEVICE.type != "cuda" and not tiny:
        sys.exit("This benchmark needs a CUDA or ROCm GPU.")
    print(
        torch.cuda.get_device_name() if DEVICE.type == "cuda" else "No GPU: the times mean nothing.",
        f"torch {torch.__version__}",
    )
    sound = check(tiny)
    side, counts = (128, [1, 16]) if tiny else (8192, [1, 4, 16, 32, 64, 128, 256, 512, 1024, 4096])
    blocks = [(128, 256)] if tiny else LLAMA_8B_BLOCK * 32
    wanted = {(side, side): sorted(set(map(plans.bucket, counts)))} | {shape: [1] for shape in blocks}
    for shape, buckets in wanted.items() if given.tune else ():
        for case, plan, speedup in tuning.tune(shape, FOUR_BIT, torch.float16, DEVICE, buckets, again=True):
            print(f"{case}: {plan}, {speedup:.2f} times the default", flush=True)
    makers = {
        "fp16": half,
        "ours, 4-bit": ours(FOUR_BIT),
        "ours, W8A8": ours(INT8),
        "ours, FP8": ours(FP8),
        "torch's int4": torch_int4,
    }
    makers |= {"GemLite": gemlite_layer} if importlib.util.find_spec("gemlite") else {}
    header(f"speed over fp16, {side}x{side}", *(f"{count} rows" for count in counts), "Llama-8B's layers, 1 token")
    base: list[float] = []
    for label, make in makers.items():
        try:
            times = timed(make, [(side, side)] * COPIES, counts) + timed(make, blocks, [1])
        except Exception as error:  # one that cannot run here must not cost the others' figures
            row(label, f"failed: {str(error).splitlines()[0][:100]}")
            sound = sound and not label.startswith("ours")
            continue
        base = base or times
        row(label, *(before / after for before, after in zip(base, times, strict=True)))
    sys.exit(not sound)


if __name__ == "__main__":
    main()
