"""check.c under the sanitizers, and on an emulated Arm processor."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from hf_quant_kernels.cpu import instruction_sets

SOURCES = Path(__file__).parents[2] / "kernels/hf_quant_kernels/cpu/csrc"


def build(compiler, flags, folder, needs=()):
    if missing := [program for program in (compiler, *needs) if not shutil.which(program)]:
        assert not os.environ.get("CI"), f"CI must have {missing}"
        pytest.skip(f"needs {missing}")
    files = [Path(__file__).with_name("check.c"), *(path for path in SOURCES.glob("*.c") if path.name != "module.c")]
    warnings = ["-Wall", "-Werror", "-Wno-unknown-pragmas", "-Wno-unused-function"]
    subprocess.run(
        [compiler, "-std=gnu11", *warnings, *flags, f"-I{SOURCES}", *files, "-lm", "-o", folder / "check"], check=True
    )
    return folder / "check"


def paths_that_pass(*command):
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return tuple(result.stdout.split())


def test_no_overrun_and_no_undefined_behaviour(tmp_path):
    program = build("cc", ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], tmp_path)
    assert paths_that_pass(program) == instruction_sets()


def test_arm_with_and_without_dot_products(tmp_path):
    program = build("aarch64-linux-gnu-gcc", ["-O3", "-static"], tmp_path, needs=["qemu-aarch64"])
    assert paths_that_pass("qemu-aarch64", "-cpu", "neoverse-n1", program) == ("neon-dot", "portable")
    assert paths_that_pass("qemu-aarch64", "-cpu", "cortex-a53", program) == ("portable",)
