"""The mixtures of types, and `--max-size`."""

import re

import gguf
import pytest

import exporting
import llama_programs
import tiny
from hf_quant_ext.config.gguf import GgufConfig
from hf_quant_ext.config.gguf.mixtures import MIXTURES
from hf_quant_ext.model.naming import StoredNames
from hf_quant_ext.planning.file_sizes import gguf_layout
from hf_quant_ext.quantization.selection import select

WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
NO_BIAS = {"attention_bias": False, "mlp_bias": False}
MODELS = {
    "deep": ("llama", WIDE | NO_BIAS | {"num_hidden_layers": 17, "num_key_value_heads": 1}),
    "tied and narrow": ("llama", NO_BIAS | {"num_hidden_layers": 9, "tie_word_embeddings": True}),
    "eight experts": ("mixtral", WIDE | {"num_local_experts": 8, "head_dim": 64}),
    "fused": ("phi3", WIDE | {"num_hidden_layers": 8}),
}


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.skipif(llama_programs.PREFIX is None, reason="LLAMA_CPP names no installation")
@pytest.mark.parametrize("name", MODELS)
def test_each_mixture_has_llama_quantizes_types(name, tmp_path):
    family, changes = MODELS[name]
    source = exporting.source(family, **changes)
    model, plain = tiny.load(None, family, source), exporting.float_gguf(source, tmp_path / "float.gguf")
    for kind, mixture in ((kind, mixture) for kind, mixture in MIXTURES.items() if mixture.file_type):
        config = GgufConfig(kind)
        config.layout = gguf_layout(model)
        ours = config.tensor_types(select(model, config, StoredNames([])).schemes)
        log = llama_programs.log("llama-quantize", "--dry-run", plain, mixture.file_type)
        theirs = {name: found.upper() for name, found in re.findall(r"\] (\S+) +- .* MiB \((\w+)\)", log)}
        # Without an importance matrix, it widens the first few of these.
        is_widened = (lambda name: "ffn_down" in name) if kind == "iq4_xs" else (lambda name: False)
        assert ours.keys() == theirs.keys()
        for tensor in (tensor for tensor in ours if not is_widened(tensor)):
            assert ours[tensor].name == theirs[tensor].replace("Q4_0", "IQ4_NL"), (kind, tensor)


@pytest.mark.parametrize("with_template", [False, True])
def test_max_size_is_met_and_spent_where_it_matters(with_template, run, tmp_path):
    def quieten(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] *= 0.01

    source = tiny.edited(exporting.source(**WIDE, **NO_BIAS), tmp_path / "model", tensors=quieten)
    like = ["--like", exporting.float_gguf(source, tmp_path / "float.gguf")] if with_template else []
    refusal = run("quantize", source, out := tmp_path / "out.gguf", "--max-size", "100kB", *like, status=1).err
    least = int(re.search(r"cannot be met.*\((\d+) bytes", refusal)[1])
    run("quantize", source, out, "--max-size", least, "--effort", "fast", *like)
    assert 0.97 * least < out.stat().st_size <= least and set(types_in(out).values()) == {"Q2_K", "F32"}
    flags = ["--overwrite", "--overrides", '{"k_proj": {"gguf_type": "q8_0"}}']
    run("quantize", source, out, "--max-size", "800kB", *flags, *like)
    found = types_in(out)
    assert 776_000 < out.stat().st_size <= 800_000 and found["blk.1.attn_k.weight"] == "Q8_0"
    assert found["blk.0.ffn_up.weight"] == "Q2_K" and found["blk.1.ffn_up.weight"] in ("IQ4_XS", "Q4_K", "Q5_K")


def test_a_size_and_a_type_do_not_go_together(run, tmp_path):
    command = ["quantize", exporting.source(), tmp_path / "out.gguf"]
    assert "does not go with gguf_type" in run(*command, "--max-size", "1MB", "--gguf-type", "q4_k", status=1).err
    assert "'q4_k_m'" in run(*command, "--gguf-type", "Q4_K_X", status=1).err
    assert "overrides['v_proj']" in run(*command, "--overrides", '{"v_proj": {"gguf_type": "Q4_K_M"}}', status=1).err
