"""Any one setting of a config changes a runtime's logits as it does transformers', or the export is refused."""

import json
import random

import gguf
import pytest

import exporting
import llama_programs
from exporting import IDS, distance
from hf_quant_ext import CheckpointError, HqqExtConfig, convert

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
CHANGES = [
    {"hidden_act": "relu", "hidden_activation": "relu"},
    {"is_causal": False},
    {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 0},
    {"rope_parameters": YARN},
    {"rope_parameters": YARN | {"attention_factor": 2.0}},
    {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}},
    {"rms_norm_eps": 0.1},
    {"head_dim": 32, "query_pre_attn_scalar": 32},
    {"attention_bias": True},
    {"tie_word_embeddings": False},
    {"final_logit_softcapping": 1.0},
]
REPORTED = [
    ("mistral", CHANGES[2]),
    ("qwen3_moe", CHANGES[3]),
    ("llama", CHANGES[0]),
    ("llama", CHANGES[1]),
    ("gemma2", CHANGES[9]),
    ("qwen2", CHANGES[7]),
    ("mistral", CHANGES[8]),
]
# Gemma 3 has a rope for each kind of block, and Phi-3 takes only its own.
ALL = [
    (family, x)
    for family in exporting.SETTINGS
    for x in CHANGES
    if family not in ("gemma3_text", "phi3") or "rope_parameters" not in x
]
QUICK = [*REPORTED, *random.Random(0).sample([case for case in ALL if case not in REPORTED], 8)]
CASES = [
    pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK), id=f"{case[0]}-{CHANGES.index(case[1])}")
    for case in ALL
]


def exported(family, changes, target, tmp_path):
    """The model, and None if its export is refused."""
    model = exporting.saved(HqqExtConfig(effort="fast"), tmp_path / "saved", family, **changes)
    try:
        return model, convert(tmp_path / "saved", tmp_path / f"out.{target}", target).folder
    except CheckpointError as refusal:
        assert any(word in str(refusal) for word in (*changes, "rope_type", "attention_factor", "bias", "tied"))
        assert not (tmp_path / f"out.{target}").exists()
        return model, None


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_in_mlx_lm(family, changes, tmp_path):
    model, folder = exported(family, changes, "mlx", tmp_path)
    if folder is not None:
        ids = IDS[:, : json.loads((folder / "config.json").read_text())["max_position_embeddings"]]
        assert distance(exporting.mlx_logits(folder, ids), model, ids) < 1e-3


@pytest.mark.skipif(llama_programs.PREFIX is None, reason="needs LLAMA_CPP")
@pytest.mark.parametrize(("family", "changes"), CASES)
def test_in_llama_cpp(family, changes, tmp_path):
    model, path = exported(family, changes, "gguf", tmp_path)
    if path is not None:
        fields = gguf.GGUFReader(path).fields
        ids = IDS[:, : fields[f"{fields['general.architecture'].contents()}.context_length"].contents()]
        assert distance(llama_programs.logits(path, ids), model, ids) < llama_programs.ROUNDING
