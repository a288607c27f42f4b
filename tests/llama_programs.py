"""Real llama.cpp, installed under the folder that LLAMA_CPP names, as by `micromamba create -p FOLDER llama.cpp`."""

import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy
import torch

PREFIX = Path(os.environ["LLAMA_CPP"]) if os.environ.get("LLAMA_CPP") else None
# It rounds each layer's inputs to 8 bits.
ROUNDING = 0.04
_FOLDER = tempfile.TemporaryDirectory()


@cache
def _probe():
    program, library = Path(_FOLDER.name, "probe"), PREFIX / "lib"
    linking = [f"-L{library}", f"-Wl,-rpath,{library},--allow-shlib-undefined", "-lllama", "-lggml"]
    source = Path(__file__).with_name("llama_probe.c")
    subprocess.run(["cc", source, "-o", program, "-idirafter", PREFIX / "include", *linking], check=True)
    return program


def _ask(command, given=b""):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def run(program, *arguments):
    return _ask([PREFIX / "bin" / program, *arguments]).decode(errors="replace")


def log(program, *arguments):
    command = [PREFIX / "bin" / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stderr.decode(errors="replace")


def _outputs(kind, path, ids, step):
    found = _ask([_probe(), path, kind, ids.shape[1], step], ids.int().numpy().tobytes())
    return torch.tensor(numpy.frombuffer(found, numpy.float32)).view(*ids.shape, -1)


def logits(path, ids, step=24):
    """From a step of 32 tokens on, a build with BLAS expands the weights, and its own kernels do not run."""
    return _outputs("logits", path, ids, step)


def embeddings(path, ids):
    """Each token's."""
    return _outputs("embeddings", path, ids, ids.shape[1])


def tokens(path, texts):
    found = _ask([_probe(), path, "tokens"], b"".join(text.encode() + b"\0" for text in texts))
    numbers = iter(numpy.frombuffer(found, numpy.int32).tolist())
    return [[next(numbers) for _ in range(count)] for count in numbers]
