"""`embedding_bits`."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, T5EncoderModel

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, convert, summary

pytestmark = pytest.mark.filterwarnings("ignore:A group size of 128", "ignore:This model will be saved as")
UNTIED = {"tie_word_embeddings": False}


def table(model):
    return model.get_input_embeddings()(torch.arange(256))


@pytest.mark.parametrize(("bits", "least", "most"), [(8, 0.002, 0.01), (4, 0.05, 0.11)])
@pytest.mark.parametrize("family", ["llama", "bert", "gemma3_text", "t5_encoder"])
def test_it_stays_packed_through_saving_and_loading(family, bits, least, most, tmp_path):
    kind = T5EncoderModel if family == "t5_encoder" else tiny.auto(family)
    folder = tiny.source("t5") if family == "t5_encoder" else tiny.source(family, **UNTIED)
    plain, wide = (
        kind.from_pretrained(folder),
        kind.from_pretrained(folder, quantization_config=HqqExtConfig(effort="fast")),
    )
    model = kind.from_pretrained(folder, quantization_config=HqqExtConfig(embedding_bits=bits, effort="fast"))
    model.save_pretrained(tmp_path)
    with tiny.no_warnings():
        again, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    ids, float_bytes = tiny.token_ids(), plain.get_input_embeddings().weight.nbytes
    for packed in (model, again, copy.deepcopy(again)):
        assert least < tiny.distance(table(packed), table(plain)) < most
        assert torch.equal(packed(ids)[0], model(ids)[0]) and packed.num_parameters() == plain.num_parameters()
        assert summary(wide).total_bytes - summary(packed).total_bytes > 0.7 * float_bytes
        assert [row.scheme.bits for row in summary(packed).layers if row.kernel == "lookup"] == [bits]
    assert tiny.distance(model(ids)[0], wide(ids)[0]) < 3 * most
    again.save_pretrained(tmp_path / "again")
    assert tiny.same_tensors(tiny.stored(tmp_path / "again"), tiny.stored(tmp_path))
    again.dequantize().save_pretrained(tmp_path / "float")
    assert torch.equal(table(kind.from_pretrained(tmp_path / "float")), table(model))


@pytest.mark.parametrize(
    "config",
    [
        AwqExtConfig(calib_size=2, embedding_bits=4),
        Fp8ExtConfig(embedding_bits=8),
        HqqExtConfig(zero_point="float", embedding_bits=4, lm_head_bits=8),
    ],
)
def test_every_method_takes_it(config, tmp_path, run):
    model = tiny.load(config, folder=tiny.source("llama", **UNTIED))
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path / "out")), tiny.output(model))
    facts = json.loads(run("inspect", tmp_path / "out", "--json").out)
    assert any("model.embed_tokens" in names for names in facts["schemes"].values())
    assert "quantized embedding" in facts["vllm"]["note"]
    convert(tmp_path / "out", tmp_path / "own", "hqq_ext")
    assert torch.equal(tiny.output(tiny.load(folder=tmp_path / "own")), tiny.output(model))


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_unpacks_it_to_our_values(bits, tmp_path):
    tiny.needs("compressed_tensors")
    from compressed_tensors.compressors import unpack_from_int32

    model = tiny.load(HqqExtConfig(embedding_bits=bits), folder=tiny.source("llama", **UNTIED))
    model.save_pretrained(tmp_path)
    words, scales, shape = (
        tiny.stored(tmp_path)[f"model.embed_tokens.weight_{x}"] for x in ("packed", "scale", "shape")
    )
    codes = unpack_from_int32(words, bits, shape).unflatten(1, (scales.shape[1], -1))
    assert torch.equal((codes * scales[..., None]).flatten(1), table(model))
    assert "Opens in stock transformers | no, this model's initializer" in (tmp_path / "README.md").read_text()


def test_a_class_that_ties_a_head_to_it_gets_it_expanded(tmp_path):
    model = tiny.load(HqqExtConfig(embedding_bits=8), "bert")
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="expanded: .*word_embeddings"):
        masked = AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert torch.equal(masked.get_output_embeddings().weight, table(model))


@pytest.mark.parametrize(
    ("family", "settings", "said"),
    [
        ("gpt2", {}, "ties its embedding to its output head.*lm_head_bits=8"),
        ("vit", {}, "no table of token embeddings"),
        ("bert", {"modules_to_not_convert": "word_embeddings"}, "and modules_to_not_convert to keep it"),
    ],
)
def test_what_cannot_be_done_is_refused(family, settings, said):
    with pytest.raises(ValueError, match=said):
        tiny.load(HqqExtConfig(embedding_bits=8, **settings), family)


@pytest.mark.parametrize("family", ["gemma", "gpt2", "t5"])
def test_a_tied_head_and_embedding_are_stored_once_when_both_are_asked_for(family, tmp_path):
    twice = tiny.load(HqqExtConfig(lm_head_bits=4, effort="fast"), family)
    twice.save_pretrained(tmp_path / "twice")
    once = tiny.reload(
        tiny.load(HqqExtConfig(lm_head_bits=4, embedding_bits=4, effort="fast"), family), tmp_path / "a", family
    )
    assert torch.equal(tiny.output(once), tiny.output(twice))
    assert once.get_input_embeddings().weight_packed is once.get_output_embeddings().weight_packed
    assert summary(once).total_bytes == summary(twice).total_bytes
    assert tiny.weight_bytes(tmp_path / "twice") - tiny.weight_bytes(tmp_path / "a") > 0.99 * 256 * 64 * 4
    once.save_pretrained(tmp_path / "b")
    assert tiny.same_tensors(tiny.stored(tmp_path / "b"), tiny.stored(tmp_path / "a"))
    plain = once.dequantize()
    assert plain.get_input_embeddings().weight is plain.get_output_embeddings().weight
    assert torch.equal(tiny.output(tiny.reload(plain, tmp_path / "c", family)), tiny.output(twice.dequantize()))


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
@pytest.mark.parametrize("head", [None, 4])
def test_a_per_layer_embedding(family, head, tmp_path):
    sizes = {"head_dim": 16, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256}
    layers = {"num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"]}
    own = {"laurel_rank": 16, "activation_sparsity_pattern": [0.0] * 2} if family == "gemma3n_text" else {}
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **tiny.TEXT | sizes | layers | own))
    plain.save_pretrained(tmp_path / "in")
    model = tiny.load(HqqExtConfig(8, 16, embedding_bits=8, lm_head_bits=head), folder=tmp_path / "in")
    again, ids = tiny.reload(model, tmp_path / "out"), tiny.token_ids()
    assert tiny.schemes(again)["model.embed_tokens_per_layer"].bits == 8
    assert 0 < tiny.distance(again.model.embed_tokens_per_layer(ids), plain.model.embed_tokens_per_layer(ids)) < 0.01
    assert torch.equal(tiny.output(again), tiny.output(model))
    assert ("model.embed_tokens.weight" in tiny.stored(tmp_path / "out")) == (head is None)
