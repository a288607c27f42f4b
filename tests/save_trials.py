"""Interrupts saves over an older model at random moments, and loads what is left.

python tests/save_trials.py FIRST_SEED COUNT
"""

import errno
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
from transformers import LlamaForCausalLM
from transformers.utils import logging

import tiny
from hf_quant_ext import HqqExtConfig, convert

ENDS = ["kill", "kill", "interrupt", "error", "full disk"]
SHARDS = ["1GB", "30KB", "45KB"]


def in_a_child(work, folder, end=None, moment=0, size=0):
    """Does `work`, and ends it just before its file operation number `moment`. Returns how many there were."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        count = 0

        def hook(event, arguments):
            nonlocal count
            writes = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod") or (
                event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            )
            if writes and str(folder) in str(arguments):
                count += 1
                if count == moment and end == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if count == moment and end in ("interrupt", "error"):
                    raise KeyboardInterrupt if end == "interrupt" else OSError(errno.EIO, "Input/output error")

        sys.addaudithook(hook)
        if end == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        try:
            work()
        finally:
            os.write(writing, str(count).encode())
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading) as pipe:
        return int(pipe.read() or 0)


def what_loads(folder, models):
    try:
        found = tiny.output(LlamaForCausalLM.from_pretrained(folder))
    except (OSError, ValueError):
        return "nothing"
    return next(name for name, model in models.items() if torch.equal(found, tiny.output(model)))


def trial(seed, candidates, root):
    draw, out = random.Random(seed), root / "work/out"
    models = dict(zip(("old", "new"), draw.sample(candidates, 2), strict=True))
    sizes, end, by_command = draw.choices(SHARDS, k=2), draw.choice(ENDS), draw.random() < 0.3
    if not hasattr(models["new"], "hf_quantizer"):
        models = {"old": models["new"], "new": models["old"]}
    models["new"].save_pretrained(root / "source")

    def prepare():
        shutil.rmtree(root / "work", ignore_errors=True)
        models["old"].save_pretrained(out, max_shard_size=sizes[0])
        (out / "notes.txt").write_text("Mine.")

    def save():
        if by_command:
            convert(root / "source", out, overwrite=True)
        else:
            models["new"].save_pretrained(out, max_shard_size=sizes[1])

    prepare()
    operations = in_a_child(save, root / "work")
    prepare()
    in_a_child(save, root / "work", end, draw.randint(1, operations), draw.randint(1, 150_000))
    left = what_loads(out, models)
    assert left != "nothing" or end == "kill", (seed, end)  # any other failure is undone
    save()
    assert what_loads(out, models) == "new" and (out / "notes.txt").read_text() == "Mine.", seed
    assert not list((root / "work").glob("**/.*")), seed
    return left


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    torch.set_num_threads(1)  # OpenMP does not survive a fork
    logging.disable_progress_bar()  # a child that is killed would keep the lock that all bars share
    warnings.simplefilter("ignore")
    # The first two have the same names and shapes, so a mix of their shards would load.
    other = tiny.source(initializer_range=0.05)
    candidates = [tiny.load(HqqExtConfig()), tiny.load(HqqExtConfig(), folder=other), tiny.load(HqqExtConfig(8))]
    with tempfile.TemporaryDirectory() as root:
        seeds = range(first, first + count)
        print(dict(sorted(Counter(trial(seed, [*candidates, tiny.load()], Path(root)) for seed in seeds).items())))
