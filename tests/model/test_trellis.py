"""`TrellisExtConfig` on whole models."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import exporting
import tiny
from hf_quant_ext import CheckpointError, HqqExtConfig, TrellisExtConfig, convert, quantize, set_backend, summary
from hf_quant_kernels import Scheme
from hf_quant_kernels.scheme import trellis_scheme

TILED = {"num_key_value_heads": 4}  # so that 64 divides every side


def load(config=None, family="llama", **options):
    return tiny.load(config, family, tiny.source(family, **TILED), **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trellis")
    with tiny.no_warnings():
        tiny.load(TrellisExtConfig(), folder=exporting.source(**TILED)).save_pretrained(folder)
    exporting.tokenizer("gpt-2").save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:A trellis needs sides")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_calibrates_saves_and_reloads(family, tmp_path):
    model, plain = tiny.load(TrellisExtConfig(4), family), tiny.load(None, family)
    assert trellis_scheme(4) in tiny.schemes(model).values()
    assert tiny.is_calibrated(model) == tiny.is_calibrated(tiny.load(HqqExtConfig(), family))
    assert tiny.share_lost(model, plain) < 0.35
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path, family)), tiny.output(model))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_it_beats_integers_of_more_bits_and_each_effort_gains(family, tmp_path):
    folder = tiny.reading_bytes(family, tmp_path, initializer_range=0.08, **TILED)
    ids = torch.tensor(
        [list(b"It is the quantized model that must read this line, which no sample of text holds. " * 3)[:128]]
    )

    def logits(config):
        model = tiny.load(config, family, folder)
        assert config is None or config.effort == "fast" or tiny.is_calibrated(model)
        return model(ids).logits.detach()

    expected = logits(None)
    fast, usual = (tiny.distance(logits(TrellisExtConfig(effort=effort)), expected) for effort in ("fast", "balanced"))
    best = tiny.distance(logits(TrellisExtConfig(effort="best", calibration_data="builtin")), expected)
    assert max(best, usual) < 0.8 * fast and usual < tiny.distance(logits(HqqExtConfig(3)), expected)


def test_it_changes_no_other_tensor_whatever_the_data():
    plain, model = load().state_dict(), load(TrellisExtConfig(calibration_data=tiny.token_ids(4, 64))).state_dict()
    kept = plain.keys() & model.keys()
    assert len(kept) > 10 and all(torch.equal(plain[key], model[key]) for key in kept)


def test_no_float_copy_stays_and_siblings_have_one_transform(saved):
    model = tiny.load(folder=saved)
    assert {row.kernel for row in summary(model).layers if row.scheme} == {"cpu"}
    block = model.model.layers[0]
    assert max(tensor.numel() for tensor in block.state_dict().values() if tensor.is_floating_point()) == 128
    assert block.self_attn.q_proj.packed.transforms_like(block.self_attn.v_proj.packed)
    assert block.mlp.gate_proj.packed.transforms_like(block.mlp.up_proj.packed)


@pytest.mark.parametrize("given", [{}, {"effort": "best", "target_bits": 3, "calibration_data": tiny.token_ids(2, 32)}])
def test_inference_mode_changes_nothing(given):
    with torch.inference_mode():
        model = load(TrellisExtConfig(**given))
    assert tiny.same_tensors(model.state_dict(), load(TrellisExtConfig(**given)).state_dict())


def test_sides_that_tiles_do_not_divide_get_integers_by_name():
    with pytest.warns(UserWarning, match="sides that 64 divides.*k_proj.*v_proj"):
        schemes = tiny.schemes(tiny.load(TrellisExtConfig(2)))
    assert {name.rpartition(".")[2] for name, scheme in schemes.items() if scheme == Scheme(3, 64)} == {
        "k_proj",
        "v_proj",
    }
    assert set(schemes.values()) == {Scheme(3, 64), trellis_scheme(2)}


def test_target_bits_and_overrides():
    model = load(TrellisExtConfig(target_bits=2.8, overrides={"o_proj": {"nbits": 4}}, calibration_data="builtin"))
    rows = [row for row in summary(model).layers if row.scheme]
    sizes = [row.shape[0] * row.shape[1] for row in rows]
    assert 2.6 < sum(row.scheme.bits * size for row, size in zip(rows, sizes, strict=True)) / sum(sizes) <= 2.8
    assert all(row.scheme.is_trellis and ("o_proj" not in row.name or row.scheme.bits == 4) for row in rows)


@pytest.mark.parametrize(
    "arguments", [{"nbits": 5}, {"nbits": True}, {"target_bits": 4.5}, {"overrides": {"mlp": {"group_size": 32}}}]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        TrellisExtConfig(**arguments)


def test_a_tied_head_can_be_a_trellis(tmp_path):
    folder = tiny.source(tie_word_embeddings=True, **TILED)
    model = tiny.load(TrellisExtConfig(4, overrides={"lm_head": {"nbits": 4}}), folder=folder)
    assert model.model.embed_tokens.scheme == trellis_scheme(4)
    assert tiny.error(model, tiny.load(folder=folder)) < 0.2
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path)), tiny.output(model))


def test_lora_trains_on_it_fits_the_float_model_and_merges(saved, tmp_path):
    model, ids = get_peft_model(tiny.load(folder=saved), LoraConfig(target_modules="all-linear")), tiny.token_ids()
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01), []
    for _ in range(12):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.3
    model.save_pretrained(tmp_path)
    on_floats = PeftModel.from_pretrained(tiny.load(folder=exporting.source(**TILED)), tmp_path)
    merged = quantize(model, TrellisExtConfig(4))
    assert max(each(ids, labels=ids).loss for each in (on_floats, merged)) < losses[0] - 0.25


def test_dequantize_and_convert_keep_its_values(saved, tmp_path):
    model = tiny.load(folder=saved)
    set_backend(model, "reference")
    expected = tiny.output(model)
    assert tiny.distance(tiny.output(model.dequantize()), expected) < 1e-5
    for to, out in (("compressed-tensors", "ct"), ("awq", "awq"), ("mlx", "mlx"), ("gguf", "a.gguf")):
        with pytest.raises(CheckpointError, match="3-bit trellis"):
            convert(saved, tmp_path / out, to)
        assert not (tmp_path / out).exists()
        assert 0 < convert(saved, tmp_path / out, to, requantize=True).added_error < (0.12 if to == "awq" else 0.01)
    assert tiny.distance(tiny.output(tiny.load(folder=tmp_path / "ct")), expected) < 0.03


def test_the_commands_and_the_card_know_it(run, tmp_path):
    run("quantize", tiny.source(**TILED), out := tmp_path / "out", "--method", "trellis", "--bits", "2")
    facts = json.loads(run("inspect", out, "--json").out)
    assert list(facts["schemes"]) == ["2-bit trellis"] and facts["format"] == "hqq_ext"
    assert facts["vllm"]["opens"] and "plugin" in facts["vllm"]["note"] and not facts["transformers"]["opens"]
    assert "trellis coding" in (out / "README.md").read_text()
    assert json.loads((out / "config.json").read_text())["quantization_config"]["hf_quant_ext"]["format_version"] == 2
    assert 0 < json.loads(run("eval", out, "--against", tiny.source(**TILED), "--json", "--tokens", 64).out)["kl"] < 0.1


def test_stock_transformers_raises(saved):
    code = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    with pytest.raises(AssertionError, match="Error"):
        tiny.python(code, saved)


LAYER = "model.layers.1.mlp.up_proj.weight"
DAMAGE = {
    "lacks.*weight_tile_scale": lambda tensors: tensors.pop(f"{LAYER}_tile_scale"),
    "lacks.*weight_column_scale": lambda tensors: tensors.pop(f"{LAYER}_column_scale"),
    "weight has the shape": lambda tensors: tensors.update({LAYER: tensors[LAYER][:64]}),
    "tile_scale has the shape": lambda tensors: tensors.update({f"{LAYER}_tile_scale": torch.ones(1, 1)}),
    "column_scale has the dtype": lambda tensors: tensors.update({f"{LAYER}_column_scale": torch.ones(64).int()}),
    "column_scales.*NaN": lambda tensors: tensors[f"{LAYER}_column_scale"].__setitem__(3, torch.nan),
    "tile_scales.*NaN": lambda tensors: tensors[f"{LAYER}_tile_scale"].fill_(torch.inf),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_tensors_are_refused(saved, message, tmp_path):
    with pytest.raises(Exception, match=message):
        tiny.load(folder=tiny.edited(saved, tmp_path, tensors=DAMAGE[message]))


@pytest.mark.parametrize("change", [{"bits": 4}, {"bits": 5}, {"rotation": 32}, {"rotation": None}, {"group_size": 64}])
def test_a_damaged_scheme_is_refused(saved, change, tmp_path):
    with pytest.raises(CheckpointError, match="trellis"):
        tiny.load(folder=tiny.edited(saved, tmp_path, lambda config: config["groups"][0]["scheme"].update(change)))
