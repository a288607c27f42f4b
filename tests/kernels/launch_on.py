"""Runs layers through compiled kernels' own launchers, on a driver that interprets them. Prints what happened."""

import json
import sys
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import idle_driver
import interpreter
from hf_quant_ext.nn import QuantExperts, Slot, make_packed
from hf_quant_kernels import Scheme
from hf_quant_kernels.faults import difference
from hf_quant_kernels.reference import REFERENCE
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.triton import launcher, matmul

warnings.simplefilter("error", RuntimeWarning)
torch.set_grad_enabled(False)
interpreter.install()
driver = idle_driver.install("sm_90", interpret=True)
assert launcher.DIRECT, "this release of Triton is new: compare its JITFunction.run with launcher.py"
launcher.DIRECT = sys.argv[1] == "direct"
INT8, FP8 = (Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8"))
LAYERS = {
    "4-bit": (Scheme(4, 64), 3),
    "4-bit, one row": (Scheme(4, 64), 1),
    "4-bit, many rows": (Scheme(4, 64), 300),
    "3-bit": (Scheme(3, 64), 1),
    "static FP8": (FP8._replace(activations="static"), 2),
    "int8, many rows": (INT8, 17),
    "experts": (Scheme(4, 64), 12),
}


found = {}
for name, (scheme, rows) in LAYERS.items():
    inputs = [torch.randn(rows, 1024, dtype=torch.bfloat16)]
    if name == "experts":
        layer = QuantExperts()
        layer.store(random_weight((3, 24, 1024), scheme, torch.bfloat16), torch.bfloat16, "triton")
        inputs.append(torch.randint(3, (rows, 2)))
    else:
        dense = torch.nn.Linear(1024, 24, dtype=torch.bfloat16)
        layer = make_packed(Slot(dense), random_weight((24, 1024), scheme, torch.bfloat16), torch.bfloat16, "triton")
    layer(*inputs)
    driver.launches.clear()
    driver.stream = 7  # it must be asked for at each launch
    out = layer(*inputs)
    found["streams"] = sorted({*found.get("streams", []), *(stream for _, stream in driver.launches)})
    driver.stream, layer.backend = 0, "reference"
    found[name] = [kernel for kernel, _ in driver.launches], difference(out, layer(*inputs))
# Siblings' tensors and sizes reach the launcher as tuples.
x, weights = (
    torch.randn(3, 1024, dtype=torch.bfloat16),
    [random_weight((n, 1024), Scheme(4, 64), torch.bfloat16, n) for n in (128, 64)],
)
case = matmul.siblings_case(weights, [None, None], x.dtype, (3,))
for _ in range(2):
    driver.launches.clear()
    outputs = matmul.multiply_siblings(x, tuple(weights), None, case)
errors = [difference(out, REFERENCE.linear(x, weight, None)) for out, weight in zip(outputs, weights, strict=True)]
found["siblings"] = [kernel for kernel, _ in driver.launches], max(errors)
print(json.dumps(found))
