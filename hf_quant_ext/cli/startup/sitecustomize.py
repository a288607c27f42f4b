"""Python imports this as it starts, because `hf-quant-ext run` has put this folder on its path."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_one() -> None:
    """Other modules may have this name too. Only later paths count, or two installs of ours would call each other."""
    paths = [os.path.abspath(path) for path in sys.path]
    others = paths[paths.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_hidden_one()
if importlib.util.find_spec("hf_quant_ext") is not None:
    importlib.import_module("hf_quant_ext")
elif importlib.util.find_spec("transformers") is not None:
    print(f"warning: {sys.executable} does not have hf-quant-ext, so it runs without our kernels.", file=sys.stderr)
