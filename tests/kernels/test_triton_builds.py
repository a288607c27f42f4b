"""What the compiler makes of the Triton kernels. Needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_launch_compiles_well(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), target]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    builds = [json.loads(line) for line in result.stdout.splitlines()]

    def cases(condition):
        return [f"{build['kernel']}: {build['case']}" for build in builds if condition(build)]

    assert {build["kernel"] for build in builds} == {"gemv", "gemm", "add_parts", "expand", "round_inputs"}
    assert not cases(lambda build: build["spilled"])
    # The smallest limits among the GPUs that share each target.
    assert not cases(lambda build: build["shared"] > {"sm_80": 99, "sm_90": 227, "gfx942": 64}[target] * 1024)
    assert not cases(
        lambda build: build["kernel"] == "gemm" and "float32" not in build["case"] and not build["tensor_cores"]
    )
    # Under 4 bits, 16 bytes of codes a thread would not fit its registers once they are floats.
    narrow = ("1-bit", "2-bit", "3-bit")
    assert not cases(
        lambda build: (
            build["kernel"] in ("gemv", "gemm") and not build["wide_loads"] and build["case"][:5] not in narrow
        )
    )
    assert not cases(
        lambda build: build["converts_integers"] and "activations" not in build["case"] and target != "gfx942"
    )
    if target == "sm_90":
        # At five, an H100 issues an 8192x8192 layer's instructions about as fast as its memory delivers the codes.
        few_rows = [
            b
            for b in builds
            if b["case"].startswith("4-bit") and "float32" not in b["case"] and "axis" not in b["case"]
        ]
        counts = [
            b["instructions_a_weight"] for b in few_rows if b["kernel"] == "gemm" and b["case"].endswith(" 1 rows")
        ]
        assert len(counts) > 3 and max(counts) < 5
