"""check.c under the sanitizers, and for processors that this one is not."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import tiny
from hf_quant_kernels.cpu import instruction_sets, native

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "kernels/hf_quant_kernels/cpu/csrc"
STRICT = ["-std=gnu11", "-Wall", "-Werror", "-Wno-unknown-pragmas", "-Wno-unused-function"]
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def require(found, what):
    if not found:
        assert not os.environ.get("CI"), f"CI must have {what}"
        pytest.skip(f"needs {what}")


def without_python(sources=SOURCES):
    return [path for path in sources.glob("*.c") if path.name != "module.c"]


def build(compiler, flags, folder, sources=SOURCES, objects=()):
    require(shutil.which(compiler), compiler)
    files = [*HERE.glob("check*.c"), *(objects or without_python(sources))]
    subprocess.run([compiler, *STRICT, *flags, f"-I{sources}", *files, "-lm", "-o", folder / "check"], check=True)
    return folder / "check"


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The kernels' object files. They take a minute to compile, so two tests share them."""
    require(shutil.which("gcc"), "gcc")
    folder = tmp_path_factory.mktemp("sanitized")
    subprocess.run(["gcc", *STRICT, *SANITIZERS, "-fPIC", "-c", *without_python()], cwd=folder, check=True)
    return list(folder.glob("*.o"))


def paths_that_pass(*command):
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return tuple(result.stdout.split())


@pytest.mark.xdist_group("sanitized")
def test_no_overrun_and_no_undefined_behaviour(sanitized, tmp_path):
    program = build("gcc", SANITIZERS, tmp_path, objects=sanitized)
    assert paths_that_pass(program) == instruction_sets()


def test_each_task_runs_once_and_no_threads_race(tmp_path):
    require(shutil.which("gcc"), "gcc")
    files = [HERE / "races.c", SOURCES / "threads.c", SOURCES / "team.c"]
    subprocess.run(["gcc", "-O1", "-fsanitize=thread", f"-I{SOURCES}", *files, "-o", tmp_path / "races"], check=True)
    # The sanitizer's own memory map clashes with some kernels' random addresses, and some sandboxes forbid fixed ones.
    fixed = ["setarch", "-R"] if subprocess.getstatusoutput("setarch -R true")[0] == 0 else []
    assert paths_that_pass(*fixed, tmp_path / "races") == ("0", "prefetched")


CLANG = shutil.which("clang-19") or shutil.which("clang") or "clang-19"
# All that the kernels may need of a C library. Windows and macOS have these too.
LIBRARY = {
    "stdlib.h": "void *malloc(size_t), *calloc(size_t, size_t), free(void *);",
    "string.h": "void *memcpy(void *, const void *, size_t), *memmove(void *, const void *, size_t);"
    "void *memset(void *, int, size_t);",
    "math.h": 'float sqrtf(float);\n#define INFINITY __builtin_inff()\n#define NAN __builtin_nanf("")',
    "malloc.h": "void *_aligned_malloc(size_t, size_t), _aligned_free(void *);",  # for clang's own headers
}


def test_built_with_clang(tmp_path):
    assert paths_that_pass(build(CLANG, ["-O1"], tmp_path)) == instruction_sets()


@pytest.mark.parametrize(
    ("flags", "fast_path"),
    [
        (["--driver-mode=cl", "--target=x86_64-pc-windows-msvc", "/GS-", "/clang:-std=gnu11"], "hfq_avx512_vnni"),
        (["--target=arm64-apple-macos11", "-std=gnu11", "-fno-stack-protector", "-nostdlibinc"], "hfq_neon_dot"),
    ],
)
def test_it_compiles_for_windows_and_macos_and_needs_no_runtime(flags, fast_path, tmp_path):
    """Their own headers cannot be had here, so module.c is left out, and nothing is linked."""
    require(shutil.which(CLANG), "clang 19")
    for name, declarations in LIBRARY.items():
        (tmp_path / name).write_text(f"#include <stddef.h>\n{declarations}\n")
    subprocess.run([CLANG, *flags, "-Werror", "-I.", "-c", "--", *without_python()], cwd=tmp_path, check=True)
    lister = Path(shutil.which(CLANG)).resolve().with_name("llvm-nm")
    listed = subprocess.check_output([lister, "--extern-only", *tmp_path.glob("*.o*")], text=True)
    needed, defined = (
        {name.lstrip("_") for name in re.findall(rf" {kinds} (\S+)", listed)} for kinds in ("U", "[^U ]")
    )
    assert fast_path in defined
    systems_own = {"chkstk", "fltused", "bzero"}  # which the compiler itself calls there
    yielding = {"sched_yield", "imp_SwitchToThread"}  # from the C library, and from kernel32
    memory = {"malloc", "calloc", "free", "memcpy", "memmove", "memset"}
    assert needed - defined - systems_own <= memory | yielding | {"sqrtf"}


SANITIZED = """
import importlib.util, itertools, sys

# In place of the installed extension.
spec = importlib.util.spec_from_file_location("hf_quant_kernels.cpu._native", sys.argv[1])
sys.modules[spec.name] = extension = importlib.util.module_from_spec(spec)
import replay_trials, torch
from hf_quant_kernels import Scheme, gptq
from hf_quant_kernels.cpu import native

assert native.extension is extension
print(sum(map(replay_trials.trial, range(100, 112))))
junk = [None, -1, 2**70, "text", b"", (), (None,), ((),), (({}, []),), (({},),), (0,) * 99]
for rows in (1, 33):
    targets, weights, scales, zeros = torch.rand(4, 1, 64, rows)
    gptq.round_block(targets.clone(), weights.clone(), torch.rand(1, 64, 64), scales, zeros, Scheme(4, 64))
calls = [(extension.unchanged, pair) for pair in itertools.product(junk, junk)]
take_one = extension.sweep, extension.sweep_tiles, extension.count_threads
calls += [(function, [bad]) for function in take_one for bad in junk]
run_one = lambda *call: extension.run((call,), 1, 0)
sounds = {run_one: [b"", (), 0, ()], extension.run: [((b"", (), 0, ()),), 1, 0], extension.matmul: [0] * 25}
for function, sound in sounds.items():
    calls += [(function, [*sound[:at], bad, *sound[at + 1 :]]) for at in range(len(sound) + 1) for bad in junk]
for function, arguments in calls:
    try:
        function(*arguments)
    except (TypeError, ValueError, OverflowError, IndexError, SystemError):
        pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="preloads a library")
@pytest.mark.xdist_group("sanitized")
def test_the_module_under_the_sanitizers_on_real_tensors_and_on_junk(sanitized, tmp_path):
    module, flags = tmp_path / "_native.so", [*SANITIZERS, "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["gcc", "-std=gnu11", *flags, SOURCES / "module.c", *sanitized, "-o", module], check=True)
    # The sanitizer must find C++'s exceptions as it starts, and torch raises some.
    found = [subprocess.getoutput(f"gcc -print-file-name={name}") for name in ("libasan.so", "libstdc++.so.6")]
    variables = {"LD_PRELOAD": " ".join(found), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(HERE.parent)}
    assert int(tiny.python(SANITIZED, module, env=os.environ | variables)) >= 4


LIST_PATHS = """
import importlib.util, sys

module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", sys.argv[1]))
print(*module.instruction_sets())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates the interpreter itself")
@pytest.mark.parametrize(("processor", "paths"), [("Nehalem", ("portable",)), ("Haswell", ("avx2", "portable"))])
def test_the_installed_module_loads_on_older_processors(processor, paths):
    """Whatever runs before a path is chosen must use none of the newer instructions."""
    require(shutil.which("qemu-x86_64"), "qemu-x86_64")
    python = [sys.executable, "-S", "-c", LIST_PATHS, native.extension.__file__]
    assert paths_that_pass("qemu-x86_64", "-cpu", processor, *python) == paths


def test_arm_with_and_without_dot_products(tmp_path):
    require(shutil.which("qemu-aarch64"), "qemu-aarch64")
    program = build("aarch64-linux-gnu-gcc", ["-O3", "-static"], tmp_path)
    assert paths_that_pass("qemu-aarch64", "-cpu", "neoverse-n1", program) == ("neon-dot", "portable")
    assert paths_that_pass("qemu-aarch64", "-cpu", "cortex-a53", program) == ("portable",)


@pytest.mark.skipif("avx512-bf16" in instruction_sets(), reason="this processor runs it")
def test_avx512_on_portable_intrinsics(tmp_path):
    require(Path("/usr/include/simde").exists(), "libsimde-dev")
    sources = shutil.copytree(SOURCES, tmp_path / "csrc")
    edits = {
        "<immintrin.h>": f'"{HERE / "portable_avx512.h"}"',
        r"(?s)static int supported\(void\) \{.*?\}\n": "static int supported(void) { return 1; }\n",
        r"#pragma GCC target.*|__asm__.*": "",
    }
    for path in sources.glob("avx512*.c"):
        for pattern, replacement in edits.items():
            path.write_text(re.sub(pattern, replacement, path.read_text()))
    program = build("gcc", ["-O1", "-fsanitize=address", "-Wno-psabi", "-Wno-error"], tmp_path, sources)
    assert paths_that_pass(program, "avx512-vnni") == ("avx512-vnni",)
    assert paths_that_pass(program, "avx512-bf16") == ("avx512-bf16",)
