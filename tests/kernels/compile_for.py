"""Compiles our plans for a GPU that need not be present, and prints what came out, one JSON object for each binary.

python tests/kernels/compile_for.py sm_90 [--all] [--only TEXT]
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

sys.path.insert(0, str(Path(__file__).parents[1]))
import idle_driver
import traced
from hf_quant_kernels import Scheme
from hf_quant_kernels.scheme import trellis_scheme
from hf_quant_kernels.triton import attention, gptq, launcher, plans, programs, sorting, viterbi
from hf_quant_kernels.triton.plans import Case, Routed

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
FOUR = Scheme(4, 64)
INT8, FP8 = (Scheme(8, None, 1, "none", number, "dynamic") for number in ("int", "fp8"))
BLOCKS = FP8._replace(group_size=128, shared_rows=128)
NVFP4, MXFP4 = Scheme(4, 16, 1, "none", "nvfp4", None, None), Scheme(4, 32, 1, "none", "mxfp4")
SCHEMES = [
    *(Scheme(bits, 64) for bits in (1, 2, 3, 4, 5, 6)),
    *(Scheme(4, group) for group in (32, 128, None)),
    *(Scheme(8, group, 1, "none") for group in (64, None)),
    *(Scheme(4, 64, 1, zeros) for zeros in ("none", "float")),
    Scheme(4, 64, 0, "float"),
    *(scheme._replace(activations=kind) for scheme in (INT8, FP8) for kind in ("dynamic", "static")),
    BLOCKS,
    NVFP4,
    MXFP4,
    *map(trellis_scheme, (2, 3, 4)),
    FOUR._replace(rotation=64),
    INT8._replace(rotation=4096),
    FOUR._replace(reordered=True),
]
# For experts: the rows of a tile, and how they are called.
ROUTES = [(1, Routed(64, 8, 8)), (16, Routed(64, 8, 0)), (32, Routed(64, 1, 0)), (64, Routed(64, 1, 0))]


def case(gpu, scheme, dtype, rows, routed=None, shape=(4096, 4096), scale_dtype=None):
    static = dtype if scheme.activations == "static" else None
    return Case(*shape, scheme, dtype, rows, gpu, scale_dtype or dtype, None if routed else dtype, static, routed)


def some_cases(gpu):
    """The default scheme at each size of tile, and each other path through the kernels at least once."""
    yield from (case(gpu, FOUR, BRAIN, rows) for rows in (1, 16, 32, 64, 256, 4096))
    yield from (case(gpu, Scheme(4, 128), HALF, rows, shape=(8192, 8192)) for rows in (1, 16))
    yield case(gpu, Scheme(4, 128), BRAIN, 16, scale_dtype=HALF)
    yield case(gpu, FOUR, SINGLE, 16)
    for rows in (1, 16):
        yield case(gpu, FOUR, BRAIN, rows, shape=(6144, 4096))._replace(siblings=(4096, 1024, 1024))
    yield from (
        case(gpu, Scheme(bits, 64), BRAIN, rows) for bits, rows in ((1, 16), (2, 16), (3, 1), (3, 32), (5, 16), (6, 1))
    )
    yield case(gpu, Scheme(8, None, 1, "none"), BRAIN, 1)
    yield from (case(gpu, NVFP4, BRAIN, 1, scale_dtype=SINGLE), case(gpu, MXFP4, BRAIN, 16))
    yield case(gpu, Scheme(4, 64, 0, "float"), HALF, 16)
    yield from (case(gpu, scheme, BRAIN, rows) for scheme in (INT8, BLOCKS) for rows in (1, 256))
    yield case(gpu, FP8._replace(activations="static"), HALF, 16)
    yield from (case(gpu, trellis_scheme(3), BRAIN, rows) for rows in (1, 16, 4096))
    yield case(gpu, FOUR._replace(rotation=64), BRAIN, 1)
    yield from (case(gpu, Scheme(4, 64, 1, "none"), BRAIN, *route) for route in (ROUTES[0], ROUTES[3]))


def all_cases(gpu):
    calls = [(rows, None) for rows in (1, 16, 32, 64, 128, 256, 4096)] + ROUTES
    for scheme, (rows, routed) in itertools.product(SCHEMES, calls):
        yield case(gpu, scheme, BRAIN, rows, routed)
        if scheme in (FOUR, Scheme(4, 128), Scheme(8, 64, 1, "none"), INT8):  # float16 changes their code most
            yield case(gpu, scheme, HALF, rows, routed)
    for rows, routed in calls:
        yield from (case(gpu, scheme, SINGLE, rows, routed) for scheme in (FOUR, INT8))
        yield case(gpu, Scheme(4, 128), BRAIN, rows, routed, scale_dtype=HALF)
        yield case(gpu, FOUR, BRAIN, rows, routed, shape=(1536, 576))


def build_a_graphs_kernels(device):
    """For a Llama-8B's heads, Gemma's with their cap, and gpt-oss's with their sinks."""
    for size, group, softcap, sinks in ((128, 4, 0.0, None), (256, 2, 50.0, None), (64, 8, 0.0, BRAIN)):
        strides = (8 * group * size, size, *(8 * size, size) * 2)
        attention.Attention(
            attention.AttentionCase(8, group, size, size, BRAIN, strides, 0.1, softcap, sinks, True), device
        )
    attention.Attention(
        attention.AttentionCase(8, 4, 128, 128, BRAIN, (4096, 128) * 3, 0.1, 0.0, None, True, True), device
    )
    block = traced.fused(traced.between_matmuls, *traced.block_tensors(2, 4096, 14336, 128, BRAIN))
    for node in (*block.nodes, *traced.fused(traced.every_formula, *torch.ones(2, 2, 3, 80, dtype=HALF)).nodes):
        node.op.build(device)


def tool(path, option, binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        return subprocess.run([path, option, file.name], capture_output=True, text=True, check=True).stdout


def main_loop(listing):
    """The instructions of the longest loop that multiplies. A layer of one step has none, and they all count."""
    labels = {name: int(address, 16) for name, address in re.findall(r"(\.L_x_\d+):\s+/\*(\w+)\*/", listing)}
    jumps = re.findall(r"/\*(\w+)\*/.*BRA.*`\((\.L_x_\d+)\)", listing)
    lines = [(int(at, 16), name) for at, name in re.findall(r"/\*(\w{4,})\*/\s+(?:@\S+ )?\s*([\w.]+)", listing)]
    loops = [[name for at, name in lines if labels.get(to, 1 << 30) <= at <= int(end, 16)] for end, to in jumps]
    loops = [loop for loop in loops if any("MMA" in name or "FFMA" in name for name in loop)]
    return max(loops, key=len, default=[name for _, name in lines])


def bytes_stored(instruction):
    """To shared memory, by one thread."""
    if instruction.startswith("STSM"):
        return 4 * int(instruction[-1]) if instruction[-2:] in (".2", ".4") else 4
    widths = {"128": 16, "64": 8, "U16": 2, "U8": 1}
    return widths.get(instruction.rpartition(".")[2], 4) if instruction.startswith("STS") else 0


def describe(built, plan, count):
    """Counting instructions takes as long as compiling."""
    if "amdgcn" in built.asm:
        code = built.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1])
    else:
        code = built.asm["ptx"]
        usage = tool(triton.knobs.nvidia.cuobjdump.path, "-res-usage", built.asm["cubin"])
        spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    facts = {"kernel": built.name, "spilled": spilled, "shared": built.metadata.shared}
    facts["tensor_cores"] = bool(re.search(r"mma\.sync|wgmma|tcgen05\.mma|v_mfma", code))
    wide = r"ld\.global[.\w]*\.v4\.b32|cp\.async\.c[ag]\.shared\.global.*0x10|load_dwordx4"
    facts["wide_loads"] = bool(re.search(wide, code))
    facts["converts_integers"] = bool(re.search(r"cvt\.rn\.f32\.[us]|v_cvt_f32_(i32|ubyte)", code))
    if "cubin" in built.asm and built.name.endswith(("gemm", "gemv")) and count:
        loop = main_loop(tool(triton.knobs.nvidia.nvdisasm.path, "-c", built.asm["cubin"]))
        threads = 32 * plan.warps
        facts["instructions_a_weight"] = round(len(loop) * threads / (plan.bn * plan.bk), 2)
        # A step's inputs may pass through once, to be reordered. Anything much more is the weight.
        inputs, weights = 2 * plan.bk * plan.bm * (plan.run > 0), 2 * plan.bk * plan.bn
        facts["stores_weights"] = sum(map(bytes_stored, loop)) * threads >= inputs + weights // 2
    return facts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=idle_driver.TARGETS)
    parser.add_argument("--all", action="store_true", help="every scheme, dtype and bucket, which takes minutes")
    parser.add_argument("--tuning", action="store_true", help="also the plans that tuning tries")
    parser.add_argument("--only", default="", help="a regular expression that a case's description must match")
    given = parser.parse_args()
    gpu, cpu, made, seen = idle_driver.install(given.target).gpu, torch.device("cpu"), [], set()
    plain = launcher.Launcher.__init__
    launcher.Launcher.__init__ = lambda self, *a, **k: plain(self, *a, **k) or made.append(self.compiled)

    def report(plan, /, **labels):
        for built in (built for built in made if built.hash not in seen):
            seen.add(built.hash)
            print(
                json.dumps(labels | describe(built, plan, bool(re.search("4-bit|trellis", labels["case"])))), flush=True
            )
        made.clear()

    for one in (all_cases if given.all else some_cases)(gpu):
        text = str(one)
        for plan in (plans.candidates(one) if given.tuning else [plans.default(one)]) * bool(
            re.search(given.only, text)
        ):
            programs.build(one, plan, cpu)
            report(plan, case=text, plan=str(plan), rows=one.rows, in_registers=plan.run > 0)
    if not given.only:
        sorting.build(cpu)
        gptq.build(cpu, Scheme(4, 64))
        gptq.build(cpu, FP8)
        viterbi.build(cpu, 3)
        build_a_graphs_kernels(cpu)
        report(None, case="no layer", plan="", rows=0, in_registers=False)


if __name__ == "__main__":
    main()
