"""Compiles every launch that our code would make, for a GPU that need not be present, and prints what came out."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.triton import launch, plans

TARGET = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}[sys.argv[1]]
TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.int32: "i32", torch.int64: "i64"}
TYPES |= {torch.int8: "i8", torch.float8_e4m3fn: "fp8e4nv"}
INT8, FP8 = (Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8"))
# Every width and kind of zero at each tile size, and the other dtypes at 4 bits.
CASES = [(Scheme(4, 64), dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)]
CASES += [
    (scheme, torch.bfloat16)
    for scheme in (Scheme(1, 64, 1, "float"), Scheme(2, 32), Scheme(3, 64), Scheme(8, 128, 1, "none"))
]
CASES += [(scheme, torch.float16) for scheme in (Scheme(4, 64, 0, "float"), INT8, FP8._replace(activations="static"))]
CASES += [(FP8._replace(group_size=128, shared_rows=128), torch.bfloat16)]
done = set()


def longest_loop(listing):
    """In instructions, each of which has its address before it."""
    labels = {name: int(address, 16) for name, address in re.findall(r"(\.L_x_\d+):\s+/\*(\w+)\*/", listing)}
    jumps = re.findall(r"/\*(\w+)\*/.*BRA.*`\((\.L_x_\d+)\)", listing)
    return max(int(address, 16) - labels.get(name, 1 << 30) for address, name in jumps) // 16


def compile_only(self, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    values, signature, constants, attributes = dict(zip(self.arg_names, arguments, strict=False)) | named, {}, {}, {}
    for place, parameter in enumerate(self.params):
        name, value = parameter.name, values[parameter.name]
        is_tensor, free = isinstance(value, torch.Tensor), not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (not is_tensor and free and value == 1):
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = f"*{TYPES[value.dtype]}" if is_tensor else "i32"
            if free and (is_tensor or value % 16 == 0):
                attributes[place,] = [["tt.divisibility", 16]]
    if (key := repr((self.fn, signature, constants, options))) in done:
        return
    done.add(key)
    built = triton.compile(ASTSource(self, signature, constants, attributes), target=TARGET, options=options)
    if TARGET.backend == "hip":
        code = built.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1])
    else:
        code = built.asm["ptx"]
        with tempfile.NamedTemporaryFile() as file:
            file.write(built.asm["cubin"])
            file.flush()
            usage = subprocess.run(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], capture_output=True, text=True
            )
            listing = subprocess.run(
                [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], capture_output=True, text=True
            )
        spilled = int(re.search(r"STACK:(\d+)", usage.stdout)[1])
    facts = {"kernel": self.fn.__name__, "case": case, "spilled": spilled, "shared": built.metadata.shared}
    facts["tensor_cores"] = bool(re.search(r"mma\.sync|wgmma|v_mfma", code))
    facts["wide_loads"] = bool(
        re.search(r"ld\.global[.\w]*\.v4\.b32|cp\.async\.c[ag]\.shared\.global.*0x10|load_dwordx4", code)
    )
    facts["converts_integers"] = bool(re.search(r"cvt\.rn\.f32\.[us]|v_cvt_f32_(i32|ubyte)", code))
    if TARGET.backend == "cuda" and "UNROLL" in constants:
        weights = constants["BN"] * constants["BK"] * constants["UNROLL"] / (32 * options["num_warps"])
        facts["instructions_a_weight"] = longest_loop(listing.stdout) / weights
    print(json.dumps(facts), flush=True)


JITFunction.run = compile_only
launch.has_fp8_units = lambda device: sys.argv[1] == "sm_90"


def empty_weight(shape, scheme, dtype):
    codes, scales, zeros = scheme.shapes(shape)
    zeros = zeros and torch.empty(zeros, dtype=torch.int32 if scheme.zero_point == "int" else dtype)
    static = torch.empty(*shape[:-2], 1) if scheme.activations == "static" else None
    return QuantizedWeight(
        torch.empty(codes, dtype=torch.int32), torch.empty(scales, dtype=dtype), zeros, scheme, shape[-1], static
    )


with torch.device("meta"):
    for scheme, dtype in CASES:
        for rows in (1, 16, 32, 64, 200, 1000):
            case = f"{scheme}, {dtype}, {rows} rows"
            launch.linear(
                torch.empty(rows, 4096, dtype=dtype),
                empty_weight((4096, 4096), scheme, dtype),
                torch.empty(4096, dtype=dtype),
            )
        for rows in (1, 64, 1000) if scheme in (Scheme(4, 64), INT8) and dtype == torch.float16 else ():
            case = f"{scheme}, {dtype}, experts on {rows} rows"
            ids = torch.empty(rows, 2, dtype=torch.int64)
            launch.experts(torch.empty(rows, 4096, dtype=dtype), empty_weight((8, 1024, 4096), scheme, dtype), ids)
    # All that tuning may choose, on the layer that GPU kernels are usually compared on.
    for scheme in (Scheme(4, 128), INT8) if sys.argv[1] == "sm_90" else ():
        for rows in (1, 16, 64, 128, 1024):
            case, x = f"{scheme}, tuning, {rows} rows", torch.empty(rows, 8192, dtype=torch.float16)
            weight = empty_weight((8192, 8192), scheme, x.dtype)
            for plan in plans.candidates(launch.case_of(x, weight, rows)):
                launch.linear(x, weight, None, plan)
