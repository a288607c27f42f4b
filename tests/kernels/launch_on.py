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
from hf_quant_kernels.selfcheck import random_weight
from hf_quant_kernels.triton import launcher, plans, tuned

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
    "4-bit, tuned": (Scheme(4, 64), 3),
    "4-bit, many rows": (Scheme(4, 64), 300),
    "3-bit": (Scheme(3, 64), 1),
    "static FP8": (FP8._replace(activations="static"), 2),
    "int8, many rows": (INT8, 17),
    "experts": (Scheme(4, 64), 12),
}


def saved_plan(case, device):
    """As if tuning had chosen the sliced GEMM wherever it fits."""
    return next((plan for plan in plans.candidates(case) if plan.kernel == "sliced_gemm"), None)


tuned.saved_plan = saved_plan
found = {}
for name, (scheme, rows) in LAYERS.items():
    inputs = [torch.randn(rows, 1024, dtype=torch.bfloat16)]
    if name == "experts":
        layer = QuantExperts()
        layer.store(random_weight((3, 24, 1024), scheme, torch.bfloat16), torch.bfloat16, "triton")
        inputs.append(torch.randint(3, (rows, 2)))
    else:
        height = 32 if "tuned" in name else 24
        dense = torch.nn.Linear(1024, height, dtype=torch.bfloat16)
        layer = make_packed(
            Slot(dense), random_weight((height, 1024), scheme, torch.bfloat16), torch.bfloat16, "triton"
        )
    layer(*inputs)
    driver.launches.clear()
    driver.stream = 7  # it must be asked for at each launch
    out = layer(*inputs)
    found["streams"] = sorted({*found.get("streams", []), *(stream for _, stream in driver.launches)})
    driver.stream, layer.backend = 0, "reference"
    found[name] = [kernel for kernel, _ in driver.launches], difference(out, layer(*inputs))
print(json.dumps(found))
