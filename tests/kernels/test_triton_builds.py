"""What the compiler makes of the Triton kernels, and how they are launched. Needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from idle_driver import TARGETS


def run(script, *arguments):
    """In a process of its own, since Triton either interprets or compiles."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("target", TARGETS)
def test_default_plans_compile_well(target):
    """A plan that needs too much shared memory raises as it is loaded."""
    builds, gpu = run("compile_for.py", target), TARGETS[target][0]

    def cases(condition):
        return [f"{build['plan']}: {build['case']}" for build in builds if condition(build)]

    eight_bit = {"gemm_8bit", "round_inputs"} if gpu.has_tensor_cores else set()
    everywhere = {"gemv", "wide_gemv", "gemm", "expand", "sort_pairs", "sweep", "flash_decoding", "fused"}
    everywhere |= {"transform_inputs", "trellis_gemm", "expand_trellis", "search"}
    assert {build["kernel"] for build in builds} == everywhere | eight_bit
    assert not cases(lambda build: build["spilled"])
    matmuls = [build for build in builds if "gem" in build["kernel"]]
    if gpu.has_tensor_cores:
        tiled = [build for build in matmuls if "gemv" not in build["kernel"] and "float32" not in build["case"]]
        tiled = [build for build in tiled if not build["plan"].startswith("trellis 1x")]
        assert not cases(lambda build: build in tiled and not build["tensor_cores"])
    # Under 4 bits, 16 bytes of codes a thread would not fit its registers once they are floats.
    # Codes of 5 or 6 bits straddle words, which the plain GEMV reads one by one.
    narrow = ("1-bit", "2-bit", "3-bit", "5-bit", "6-bit")
    assert not cases(lambda b: b in matmuls and not b["wide_loads"] and not any(bits in b["case"] for bits in narrow))
    if gpu.is_amd:
        return
    unpacking = [*matmuls, *(build for build in builds if build["kernel"] == "expand")]
    assert not cases(lambda build: build in unpacking and build["converts_integers"] and "8bit" not in build["kernel"])
    trellis = [build for build in matmuls if build["plan"].startswith("trellis 1x")]
    assert max(build["instructions_a_weight"] for build in trellis) < 7.5
    assert not cases(lambda build: build in trellis and build["stores_weights"])
    four = [b for b in matmuls if "4-bit" in b["case"] and "float32" not in b["case"] and "axis" not in b["case"]]
    decoding = [build for build in four if build["rows"] <= 16]
    assert len(decoding) > 3
    # From 128 rows on, an H100 is faster with a tile too tall for its registers.
    in_registers = (
        [build for build in four if target != "sm_90" or build["rows"] < 128] if gpu.has_tensor_cores else decoding
    )
    assert not cases(lambda build: build in in_registers and build["stores_weights"])
    # At 4.7, an H100 issues a layer's instructions as fast as its memory delivers the codes.
    most = 4.7 if gpu.has_tensor_cores else 7
    paired = [build for build in decoding if "with scales in" not in build["case"]]
    assert not cases(lambda build: build in paired and build["instructions_a_weight"] > most)


@pytest.mark.slow
def test_what_tuning_tries_compiles():
    builds = run("compile_for.py", "sm_90", "--tuning", "--only", "8192x8192.* 16 rows")
    assert len(builds) > 5 and not any(build["spilled"] or build["stores_weights"] for build in builds)


@pytest.mark.parametrize("call", ["direct", "public"])
def test_compiled_launches_are_given_the_right_arguments(call):
    [found] = run("launch_on.py", call)
    assert found.pop("streams") == [7]
    assert {name: launches for name, (launches, _) in found.items()} == {
        "4-bit": ["gemm"],
        "4-bit, one row": ["wide_gemv"],
        "4-bit, many rows": ["expand"],
        "3-bit": ["gemm"],
        "static FP8": ["round_inputs", "gemm_8bit"],
        "int8, many rows": ["round_inputs", "gemm_8bit"],
        "experts": ["sort_pairs", "gemm"],
        "siblings": ["gemm"],
    }
    assert all(error < 0.01 for _, error in found.values())
