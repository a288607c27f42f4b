"""The default call, which calibrates on the built-in text where it can, and the other efforts."""

import logging
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig, set_backend, summary
from hf_quant_ext.calibration import effort
from hf_quant_ext.calibration.activations import outliers
from hf_quant_ext.calibration.solve.blocks import BlockSolver
from hf_quant_ext.data import builtin

DATA = tiny.token_ids(16, 64, seed=1)
PARTS = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
OFFLOADED = dict.fromkeys(PARTS, "cpu") | {"model.layers.1": "disk"}
pytestmark = pytest.mark.filterwarnings("ignore:A group size of 128", "ignore:This model will be saved as")


def loss(model, plain):
    return sum(tiny.distance(tiny.output(model, seed), tiny.output(plain, seed)) ** 2 for seed in range(20, 28))


def facts(model):
    return model.config.quantization_config.to_dict()["hf_quant_ext"]


def floats(model):
    return {key: t for key, t in model.state_dict().items() if t.dim() == 1 and t.is_floating_point()}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "bert", "t5", "gemma3_text"])
def test_the_default_beats_fast_and_changes_no_norm(family, tmp_path):
    folder = tiny.reading_bytes(family, tmp_path / "float")
    with tiny.no_warnings():
        plain, fast, model = (
            tiny.load(c, family, folder) for c in (None, HqqExtConfig(3, 32, effort="fast"), HqqExtConfig(3, 32))
        )
    assert loss(model, plain) < 0.9 * loss(fast, plain)
    assert floats(plain) and tiny.same_tensors(floats(model), floats(plain))
    assert "calibration" not in facts(fast) and "uncalibrated" not in facts(fast)
    again = tiny.reload(model, tmp_path / "out", family)
    assert torch.equal(tiny.output(again), tiny.output(model))
    assert "The text was the built-in one." in summary(again).notes
    assert "tokens of hf-quant-ext's built-in text; no scale is folded" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"axis": 0}, "calibration needs axis=1"),
        ("llama", {"overrides": {"o_proj": {"axis": 0}}}, "calibration needs axis=1"),
        ("llama", {"solver": "reference"}, "takes no data"),
        ("vit", {}, "does not run on text"),
        ("whisper", {}, "does not run on text"),
        ("clip", {}, "does not run on text alone"),
    ],
)
def test_where_calibration_cannot_run_the_default_is_fast_and_says_why(family, settings, reason, tmp_path):
    folder = tiny.reading_bytes(family, tmp_path / "float")
    for name in ("balanced", "fast"):
        model = tiny.load(HqqExtConfig(**settings, effort=name), family, folder)
        model.save_pretrained(tmp_path / name)
    assert tiny.same_tensors(tiny.stored(tmp_path / "balanced"), tiny.stored(tmp_path / "fast"))
    assert reason in str(summary(tiny.load(None, family, tmp_path / "balanced")))
    assert reason in (tmp_path / "balanced/README.md").read_text()
    assert reason not in (tmp_path / "fast/README.md").read_text()


@pytest.mark.parametrize(
    "config", [HqqExtConfig(lm_head_bits=8), Fp8ExtConfig(weight_granularity="tensor")], ids=["default", "per tensor"]
)
def test_offloading_to_disk_changes_nothing_and_leaves_no_file(config, tmp_path):
    model = tiny.load(config, "gemma", device_map=dict(OFFLOADED), offload_folder=tmp_path / "offload")
    assert tiny.same_tensors(model.state_dict(), tiny.load(config, "gemma").state_dict())
    assert not list((tmp_path / "offload").iterdir())


def test_without_a_tokenizer_the_default_is_quiet_and_what_was_asked_for_is_not():
    folder = tiny.without_tokenizer()
    with tiny.no_warnings():
        assert "no tokenizer loads" in str(summary(tiny.load(HqqExtConfig(), folder=folder)))
    with pytest.warns(UserWarning, match='effort="best" has no effect, because no tokenizer'):
        tiny.load(HqqExtConfig(effort="best"), folder=folder)
    with pytest.raises(ValueError, match='calibration_data="builtin" cannot be used: no tokenizer'):
        tiny.load(HqqExtConfig(calibration_data="builtin"), folder=folder)


def test_a_tokenizer_of_another_model_is_not_calibrated_on(tmp_path):
    folder = tiny.edited(tiny.source("llama"), tmp_path)
    words = Tokenizer(models.WordLevel({"the": 300, "?": 301}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    assert "does not fit the model" in str(summary(tiny.load(HqqExtConfig(), folder=folder)))
    assert facts(tiny.load(HqqExtConfig(calibration_data=DATA), folder=folder))["calibration"]["notes"] == []
    assert tiny.schemes(tiny.load(W8A8ExtConfig(), folder=folder))


def test_a_tokenizer_that_knows_none_of_the_text_is_not_calibrated_on(tmp_path):
    """As a protein model's does not. Every token would be the unknown one, and the result worse than with no data."""
    model = tiny.load(HqqExtConfig(), folder=tiny.with_tokenizer("llama", tmp_path))
    assert "its tokenizer does not know the built-in text" in str(summary(model))


def test_too_little_memory_is_a_reason_too(tmp_path, monkeypatch):
    folder = tiny.reading_bytes("llama", tmp_path)
    fast = tiny.load(HqqExtConfig(effort="fast"), folder=folder)
    with monkeypatch.context() as patch:
        patch.setattr("hf_quant_ext.quantization.memory_plan.free_memory", lambda _: 1000)
        with pytest.warns(UserWarning, match="Calibration stopped.*free, and calibration needs"):
            model = tiny.load(HqqExtConfig(), folder=folder)
    assert facts(model)["uncalibrated"] == "too little memory was free"
    assert tiny.same_tensors(model.state_dict(), fast.state_dict())

    solve = BlockSolver.solve

    def until_the_second(self, block, layers, *more):
        if ".1." in layers[0].name:
            raise torch.OutOfMemoryError
        return solve(self, block, layers, *more)

    monkeypatch.setattr(BlockSolver, "solve", until_the_second)
    with pytest.warns(UserWarning, match="Calibration stopped"):
        model = tiny.load(HqqExtConfig(), folder=folder)
    assert "memory ran out after 7 of 14 layers" in str(summary(model))
    assert tiny.same_tensors(model.model.layers[1].state_dict(), fast.model.layers[1].state_dict())
    assert {row.kernel for row in summary(model).layers if row.scheme} == {"cpu"}


def test_a_model_that_overflows_fails_only_where_calibration_was_asked_for(tmp_path):
    def overflow(tensors):
        tensors["model.layers.1.input_layernorm.weight"] *= 1e30

    folder = tiny.edited(tiny.reading_bytes("llama", tmp_path / "sound"), tmp_path / "huge", tensors=overflow)
    with pytest.warns(UserWarning, match="Calibration stopped: it failed after 7 of 14.*NaN or infinite"):
        assert len(tiny.schemes(tiny.load(HqqExtConfig(), folder=folder))) == 14
    with pytest.raises(ValueError, match="NaN or infinite"):
        tiny.load(HqqExtConfig(calibration_data="builtin"), folder=folder)


@pytest.mark.parametrize("name", ["balanced", "best"])
def test_a_stopped_command_resumes_to_the_same_tensors(name, run, tmp_path, monkeypatch):
    folder, solve, solved = (
        tiny.reading_bytes("llama", tmp_path / "float", tie_word_embeddings=name == "best"),
        BlockSolver.solve,
        [],
    )
    flags = ("--effort", name, "--lm-head-bits", 4, "--calib-size", 8)
    run("quantize", folder, tmp_path / "whole", *flags)

    def stopping_once(self, block, layers, *more):
        solved.append(layers[0].name.split(".")[2])
        if len(solved) == 2:
            raise KeyboardInterrupt
        return solve(self, block, layers, *more)

    monkeypatch.setattr(BlockSolver, "solve", stopping_once)
    run("quantize", folder, tmp_path / "out", *flags, status=130)
    assert "Resuming" in run("quantize", folder, tmp_path / "out", *flags).err
    assert solved == ["0", "1", "1"]
    assert tiny.same_tensors(tiny.stored(tmp_path / "out"), tiny.stored(tmp_path / "whole"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_each_effort_beats_the_one_before_on_the_same_data(family, tmp_path):
    """Without a tokenizer, so that no effort mixes the built-in text into it."""
    plain, data = tiny.load(None, family), tiny.token_ids(64, 64, seed=1)
    fast, balanced, best = (
        loss(
            tiny.load(HqqExtConfig(3, 32, calibration_data=data, effort=name), family, tiny.without_tokenizer(family)),
            plain,
        )
        for name in ("fast", "balanced", "best")
    )
    assert balanced < 0.95 * fast and best < 0.99 * balanced, (fast, balanced, best)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5", "mixtral"])
def test_best_needs_no_data_and_keeps_the_norms_in_bfloat16(family, tmp_path):
    folder = tiny.reading_bytes(family, tmp_path)
    plain, fast, best = (
        tiny.load(config, family, folder, dtype=torch.bfloat16)
        for config in (None, HqqExtConfig(3, 32, effort="fast"), HqqExtConfig(3, 32, effort="best", calib_size=12))
    )
    assert loss(best, plain) < 0.8 * loss(fast, plain) and tiny.same_tensors(floats(best), floats(plain))
    assert "YAQA" in facts(best)["calibration"]["algorithms"][-1]
    assert ("what the model wrote" in str(summary(best))) == (family not in ("bert", "t5"))
    assert [p.requires_grad for p in best.parameters()] == [p.requires_grad for p in fast.parameters()]


@pytest.mark.parametrize("make", [HqqExtConfig, AwqExtConfig, W8A8ExtConfig])
def test_fold_scales_decides_whether_norms_change(make, tmp_path):
    folder = tiny.with_outliers("llama", tmp_path)
    plain = floats(tiny.load(None, folder=folder))
    for fold in (None, True, False):
        model = tiny.load(make(calibration_data=DATA, fold_scales=fold), folder=folder)
        assert tiny.same_tensors(floats(model), plain) == (fold is False)


def test_built_in_text_is_mixed_into_narrow_data_and_helps_other_inputs(tmp_path):
    folder, narrow = tiny.reading_bytes("llama", tmp_path / "float"), DATA % 6 + 3
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    plain, alone, mixed = (
        tiny.load(config, folder=place)
        for config, place in zip(
            [None, *[HqqExtConfig(3, 32, calibration_data=narrow)] * 2], (folder, bare, folder), strict=True
        )
    )
    assert "2048 tokens of the built-in text were mixed in." in summary(mixed).notes
    assert loss(mixed, plain) < 0.8 * loss(alone, plain)


def test_a_wide_layer_is_solved_in_panels(tmp_path, monkeypatch):
    folder, widths, cholesky = tiny.reading_bytes("llama", tmp_path), [], torch.linalg.cholesky_ex
    monkeypatch.setattr(effort, "_BALANCED_WIDTH", 64)
    monkeypatch.setattr("hf_quant_ext.algorithms.regression.correction", lambda x, errors: 0 * errors.T @ x)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: widths.append(len(matrix)) or cholesky(matrix))
    plain, fast, model = (
        tiny.load(c, folder=folder) for c in (None, HqqExtConfig(3, 32, effort="fast"), HqqExtConfig(3, 32))
    )
    assert plain.config.intermediate_size > max(widths) == 64 and loss(model, plain) < 0.8 * loss(fast, plain)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_head_is_calibrated(family, tmp_path, monkeypatch):
    folder = tiny.reading_bytes(family, tmp_path, tie_word_embeddings=family == "gpt2")
    monkeypatch.setattr("hf_quant_ext.calibration.solve.head._WEIGHTS_AT_ONCE", 64 * 100)
    plain, fast, model = (
        tiny.load(c, family, folder)
        for c in (None, HqqExtConfig(8, lm_head_bits=4, effort="fast"), HqqExtConfig(8, lm_head_bits=4))
    )
    hidden = plain.base_model(tiny.token_ids(8, 32, seed=9))[0]
    errors = [tiny.distance(m.lm_head(hidden), plain.lm_head(hidden)) for m in (model, fast)]
    assert errors[0] < 0.9 * errors[1]


def test_long_work_is_announced_with_the_way_out(tmp_path, monkeypatch, caplog):
    folder = tiny.reading_bytes("llama", tmp_path)
    with caplog.at_level(logging.WARNING, "hf_quant_ext"):
        tiny.load(HqqExtConfig(), folder=folder)
        assert "Calibrating" not in caplog.text
        monkeypatch.setattr("hf_quant_ext.calibration.engine.estimated_seconds", lambda *_: 600.0)
        tiny.load(HqqExtConfig(), folder=folder)
    assert 'roughly 10 min. effort="fast" needs no calibration' in caplog.text


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_w8a8_spares_only_the_layers_that_outliers_would_ruin(has_tokenizer, tmp_path, monkeypatch):
    def hide_outliers(tensors):
        """The float model computes the same, but two channels of one norm are far above the rest."""
        for key, tensor in tensors.items():
            if key.endswith("layers.1.post_attention_layernorm.weight"):
                tensor[[7, 30]] *= 10_000
            elif key.endswith(("layers.1.mlp.gate_proj.weight", "layers.1.mlp.up_proj.weight")):
                tensor[:, [7, 30]] /= 10_000
            elif key.endswith(("model.norm.weight", "layers.1.mlp.down_proj.weight")):
                tensor *= 20

    sound = tiny.reading_bytes("llama", tmp_path / "sound", tie_word_embeddings=False)
    spiky = tiny.edited(sound, tmp_path / "spiky", tensors=hide_outliers)
    with tiny.no_warnings():
        tiny.load(W8A8ExtConfig(), folder=sound)
        tiny.load(Fp8ExtConfig(), folder=spiky)
        smoothed = tiny.load(W8A8ExtConfig(calibration_data="builtin"), folder=spiky)
    for path in () if has_tokenizer else spiky.glob("tokenizer*"):
        path.unlink()
    with pytest.warns(UserWarning, match=r'keep 16-bit ones.*calibration_data="builtin"'):
        spared = tiny.load(W8A8ExtConfig(), folder=spiky)
    float_inputs = {name for name, scheme in tiny.schemes(spared).items() if not scheme.activations}
    assert float_inputs == {"model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"}
    assert tiny.schemes(tiny.reload(spared, tmp_path / "out")) == tiny.schemes(spared)
    monkeypatch.setattr(outliers, "_MOST_KL", torch.inf)
    plain, ruined = tiny.load(None, folder=spiky), tiny.load(W8A8ExtConfig(), folder=spiky)
    assert {scheme.activations for scheme in tiny.schemes(ruined).values()} == {"dynamic"}
    set_backend(spared, "reference")  # the C kernels round even a weight-only layer's inputs
    assert max(loss(smoothed, plain), loss(spared, plain)) < 0.05 * loss(ruined, plain)


def test_w8a8_spares_an_encoders_layers_too(tmp_path):
    def hide_outliers(tensors):
        """As above, in the values of one attention layer."""
        block = "encoder.layer.1.attention"
        for part in ("weight", "bias"):
            tensors[f"{block}.self.value.{part}"][[7, 30]] *= 10_000
        tensors[f"{block}.output.dense.weight"] *= 100
        tensors[f"{block}.output.dense.weight"][:, [7, 30]] /= 10_000

    with tiny.no_warnings():
        tiny.load(W8A8ExtConfig(), "bert")
    with pytest.warns(UserWarning, match=r"keep 16-bit ones: encoder.layer.1.attention.output.dense\."):
        tiny.load(W8A8ExtConfig(), "bert", tiny.edited(tiny.source("bert"), tmp_path, tensors=hide_outliers))


def test_chats_go_through_the_template_and_samples_keep_their_marks():
    tokenizer, model = tiny.byte_tokenizer(), tiny.load(None)
    rows = builtin.BuiltinText(model, tokenizer).samples()
    assert {int(row[0]) for row in rows} == {tokenizer.bos_token_id}
    assert "<turn>assistant" in "".join(tokenizer.decode(row[1:]) for row in rows)
    tokenizer.chat_template = None
    assert "<turn>" not in "".join(tokenizer.decode(row[1:]) for row in builtin.BuiltinText(model, tokenizer).samples())


@pytest.mark.parametrize(("positions", "lengths"), [(4096, [128, 1024, 384]), (500, [128, 500, 500, 384, 24])])
def test_samples_reach_far_positions_and_add_up_to_the_tokens_asked_for(positions, lengths):
    model = tiny.load(None)
    model.config.max_position_embeddings = positions
    assert list(map(len, builtin.BuiltinText(model, tiny.byte_tokenizer()).samples(1536))) == lengths


def test_w8a8_still_loads_a_model_that_fails_on_text(tmp_path, monkeypatch):
    folder = tiny.reading_bytes("llama", tmp_path)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="not known, as it did not run on text.*division by zero"):
        model = tiny.load(W8A8ExtConfig(), folder=folder)
    assert {scheme.activations for scheme in tiny.schemes(model).values()} == {"dynamic"}
