"""The mixtures of types, and `--max-size`."""

import re

import gguf
import pytest
import torch

import exporting
import llama_programs
import tiny
from exporting import IDS
from hf_quant_ext.calibration.solve import sensitivity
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


def quieten(tensors):
    tensors["model.layers.0.mlp.down_proj.weight"] *= 0.01


def with_an_outlier_for_the_head(tensors):
    """The logits stay as they are, but for that channel's share."""
    tensors["model.norm.weight"][3] *= 300
    tensors["lm_head.weight"][:, 3] = 0


def distance_in_llama_cpp(path, source):
    return exporting.distance(llama_programs.logits(path, IDS), tiny.load(None, folder=source))


@pytest.mark.parametrize("kind", ["q3_k_m", "q4_k"])
def test_a_mixture_keeps_its_size_and_its_main_type_and_spends_the_rest_where_it_matters(kind, run, tmp_path):
    source = tiny.edited(exporting.source(**WIDE, **NO_BIAS), tmp_path / "model", tensors=quieten)
    run("quantize", source, usual := tmp_path / "usual.gguf", "--gguf-type", kind, "--effort", "fast")
    run("quantize", source, out := tmp_path / "out.gguf", "--gguf-type", kind)
    found, main = types_in(out), MIXTURES[kind].base.name
    assert 0.99 * usual.stat().st_size < out.stat().st_size <= usual.stat().st_size
    assert found["blk.0.ffn_down.weight"] == found["blk.0.ffn_up.weight"] == main and found != types_in(usual)
    assert found["blk.1.ffn_gate.weight"] == found["blk.1.ffn_up.weight"]
    assert set(found.values()) <= {main, "Q4_K", "Q5_K", "Q5_0", "Q6_K", "Q8_0", "F32"}
    assert types_in(usual)["blk.0.attn_v.weight"] == "Q5_K" and types_in(usual)["output.weight"] == "Q6_K"
    file_types = [gguf.GGUFReader(path).fields["general.file_type"].contents() for path in (usual, out)]
    assert file_types[0] == file_types[1]


@pytest.mark.parametrize(("kind", "heads"), [("q4_k_m", ("Q5_0", "Q8_0")), ("q4_0", ("Q8_0",))])
def test_a_head_whose_inputs_have_an_outlier_gets_short_blocks(kind, heads, run, tmp_path):
    plain = exporting.source(**WIDE, **NO_BIAS, num_hidden_layers=1)
    source = tiny.edited(plain, tmp_path / "model", tensors=with_an_outlier_for_the_head)
    run("quantize", source, out := tmp_path / "out.gguf", "--gguf-type", kind)
    assert types_in(out)["output.weight"] in heads
    if llama_programs.PREFIX:
        flags = ["--gguf-type", kind, "--overrides", '{"lm_head": {"gguf_type": "q6_k"}}']
        run("quantize", source, usual := tmp_path / "usual.gguf", *flags)
        assert distance_in_llama_cpp(out, source) < 0.7 * distance_in_llama_cpp(usual, source)


def test_a_model_with_no_backward_pass_is_calibrated_at_the_usual_types(run, tmp_path, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("no derivative")

    monkeypatch.setattr(torch.Tensor, "backward", refuse)
    printed = run("quantize", exporting.source(**WIDE, num_hidden_layers=1), out := tmp_path / "out.gguf")
    assert "usual types" in printed.err and "no derivative" in printed.err and "Calibrated on" in printed.out
    assert [types_in(out)[f"{x}.weight"] for x in ("blk.0.attn_v", "output")] == ["Q5_K", "Q6_K"]


def test_a_layer_that_the_text_does_not_reach_keeps_its_usual_type(run, tmp_path, monkeypatch):
    def without_the_head(*arguments, measure=sensitivity.measure):
        return measure(*arguments) | {"lm_head": torch.zeros(3)}

    monkeypatch.setattr(sensitivity, "measure", without_the_head)
    run("quantize", exporting.source(**WIDE, num_hidden_layers=1), out := tmp_path / "out.gguf")
    assert types_in(out)["output.weight"] == "Q6_K"


@pytest.mark.parametrize("with_template", [False, True])
def test_max_size_is_met_and_spent_where_it_matters(with_template, run, tmp_path):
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
