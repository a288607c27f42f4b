"""llama.cpp's own converter, from the source tree that LLAMA_CPP_SOURCE names."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

SOURCE = Path(os.environ["LLAMA_CPP_SOURCE"]) if os.environ.get("LLAMA_CPP_SOURCE") else None


def convert(folder, out, *flags):
    """In a process of its own, as it brings its own release of the gguf package."""
    command = [sys.executable, __file__, folder, "--outfile", out, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return out


def _for_tiny_models():
    """It knows only published tokenizers, by their hashes, and the tests make their own."""
    import conversion

    find = conversion.get_model_class

    def with_byte_pairs(*arguments, **options):
        kind = find(*arguments, **options)
        kind.get_vocab_base_pre = lambda *_: "gpt-2"
        if not kind.__name__.startswith("Bert"):
            kind.set_vocab = kind._set_vocab_gpt2
        return kind

    def settings_as_saved(folder, *_, **__):
        """transformers 5 would drop the older names of settings, which the converter still reads."""
        return json.loads((folder / "config.json").read_text())

    conversion.get_model_class = with_byte_pairs
    conversion.ModelBase.load_hparams = staticmethod(settings_as_saved)


if __name__ == "__main__":
    sys.path[:1] = [str(SOURCE), str(SOURCE / "gguf-py")]
    _for_tiny_models()
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
