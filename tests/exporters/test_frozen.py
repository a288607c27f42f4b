"""What the exporters wrote for one checkpoint, when llama.cpp and mlx-lm gave its logits from it."""

import gguf

import tiny
from hf_quant_ext import convert

FROZEN = tiny.DATA / "exports"


def contents(path):
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields | {x.name: (x.tensor_type, x.shape.tolist(), x.data.tobytes()) for x in reader.tensors}


def test_gguf(tmp_path):
    found = contents(convert(FROZEN / "checkpoint", tmp_path / "out.gguf", "gguf").folder)
    assert found | contents(FROZEN / "checkpoint.gguf") == found  # keys may be added


def test_mlx(tmp_path):
    convert(FROZEN / "checkpoint", tmp_path, "mlx")
    assert tiny.same_tensors(tiny.stored(tmp_path), tiny.stored(FROZEN / "mlx"))
