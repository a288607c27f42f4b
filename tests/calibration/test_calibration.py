import json
import threading

import pytest
import torch

import tiny
from hf_quant_ext import AwqExtConfig, HqqExtConfig, summary
from hf_quant_ext.algorithms.recipe import Scaling
from hf_quant_ext.calibration.capture.block_inputs import iter_block_inputs
from hf_quant_ext.calibration.capture.runner import BlockRunner
from hf_quant_ext.calibration.capture.shared_inputs import find_shared_inputs
from hf_quant_ext.calibration.solve import folding
from hf_quant_ext.model.structure import find_layers

DATA = tiny.token_ids(16, 64, seed=1)
pytestmark = pytest.mark.filterwarnings("ignore:A group size of 128", "ignore:This model will be saved as")


def batches(family):
    plain = tiny.load(None, family)
    return [{k: v for k, v in tiny.inputs(plain, seed).items() if k != "decoder_input_ids"} for seed in range(1, 17)]


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma3_text",
        "qwen3",
        "phi3",
        "gpt2",
        "opt",
        "falcon",
        "qwen2_moe",
        "gpt_oss",
        "t5",
        "bert",
        "vit",
        "llava",
        "whisper",
    ],
)
def test_calibration_beats_no_calibration_on_new_inputs(family, tmp_path):
    folder = tiny.with_outliers(family, tmp_path / "float")
    data = batches(family) if family in ("vit", "llava", "whisper") else DATA
    plain, *models = (
        tiny.load(c, family, folder) for c in (None, HqqExtConfig(3, 32), HqqExtConfig(3, 32, calibration_data=data))
    )
    errors = [
        sum(tiny.distance(tiny.output(m, seed), tiny.output(plain, seed)) for seed in range(20, 26)) for m in models
    ]
    assert errors[1] < 0.9 * errors[0]
    assert tiny.schemes(models[1]) == tiny.schemes(models[0])
    assert torch.equal(tiny.output(tiny.reload(models[1], tmp_path / "out", family)), tiny.output(models[1]))
    assert not [thread for thread in threading.enumerate() if type(thread).__name__ == "_Run"]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (
            "llama",
            {
                "q_proj": "input_layernorm",
                "o_proj": "v_proj",
                "gate_proj": "post_attention_layernorm",
                "down_proj": "up_proj",
            },
        ),
        (
            "gemma",
            {
                "q_proj": "input_layernorm",
                "o_proj": "v_proj",
                "gate_proj": "post_attention_layernorm",
                "down_proj": "up_proj",
            },
        ),
        (
            "phi3",
            {
                "qkv_proj": "input_layernorm",
                "o_proj": "qkv_proj",
                "gate_up_proj": "post_attention_layernorm",
                "down_proj": "gate_up_proj",
            },
        ),
        (
            "gpt_neox",
            {
                "query_key_value": "input_layernorm",
                "dense": "query_key_value",
                "dense_h_to_4h": "post_attention_layernorm",
            },
        ),
        ("opt", {"q_proj": "self_attn_layer_norm", "out_proj": "v_proj", "fc1": "final_layer_norm", "fc2": "fc1"}),
        ("olmo2", {"o_proj": "v_proj", "down_proj": "up_proj"}),  # its norms come after
        ("bert", {"dense": "value"}),  # its norms also feed the residual
        (
            "qwen2_moe",
            {"q_proj": "input_layernorm", "o_proj": "v_proj", "down_proj": "up_proj"},
        ),  # the router reads the norm
    ],
)
@torch.no_grad()
def test_folds_are_found_and_leave_the_logits_unchanged(family, expected):
    model = tiny.load(None, family)
    before = tiny.output(model)
    name, stack = next((name, m) for name, m in model.named_modules() if isinstance(m, torch.nn.ModuleList))
    layers = [x for x in find_layers(model) if x.name.startswith(f"{name}.0.") and not x.is_experts and x.shape[0] > 1]
    for block, calls in iter_block_inputs(model, [{"input_ids": DATA[:2], "use_cache": False}], [stack[0]]):
        runner = BlockRunner(block, torch.device("cpu"))
        folds = {g: folding.discover(runner, calls[0], g, layers) for g in find_shared_inputs(runner, layers, calls[0])}
    folds = {group: fold for group, fold in folds.items() if fold}
    assert {g.layers[0].name.split(".")[-1]: fold.producer.split(".")[-1] for g, fold in folds.items()} == expected
    for group, fold in folds.items():
        folding.apply(runner, group, fold, (torch.rand(512) * 4 + 0.25)[fold.source])
    assert tiny.distance(tiny.output(model), before) < 1e-5
    if family in ("llama", "phi3"):  # two query heads share each value head
        source = next(fold.source for group, fold in folds.items() if "o_proj" in group.layers[0].name).view(2, 2, 16)
        assert torch.equal(source[:, 0], source[:, 1])


def test_a_fold_that_fails_its_proof_is_dropped(monkeypatch, tmp_path):
    real, folder = folding.discover, tiny.with_outliers("gemma", tmp_path)
    monkeypatch.setattr(folding, "discover", lambda *given: real(*given)._replace(offset=0.0))
    plain, model = (
        tiny.load(c, "gemma", folder) for c in (None, HqqExtConfig(8, calibration_data=DATA, backend="reference"))
    )
    assert torch.equal(model.model.layers[0].input_layernorm.weight, plain.model.layers[0].input_layernorm.weight)
    assert tiny.share_lost(model, plain) < 0.02 and tiny.error(model, plain) < 0.01


def test_scales_that_lose_to_plain_rounding_on_the_block_give_way_to_none(monkeypatch):
    harmful = Scaling("harmful", lambda weights, inputs, scheme, source: 1 + 31.0 * (source % 9 == 0))
    monkeypatch.setattr("hf_quant_ext.config.methods.AWQ", harmful)
    plain, model = (tiny.load(config, "qwen3") for config in (None, AwqExtConfig(calibration_data=DATA)))
    assert torch.equal(model.model.layers[0].input_layernorm.weight, plain.model.layers[0].input_layernorm.weight)
    assert tiny.distance(tiny.output(model), tiny.output(plain)) < tiny.distance(
        tiny.output(tiny.load(HqqExtConfig(), "qwen3")), tiny.output(plain)
    )


@pytest.mark.parametrize("zero_point", [True, False])
def test_autoawqs_own_layer_computes_what_we_do_from_our_files(zero_point, tmp_path):
    with pytest.warns(UserWarning) as caught:
        model = tiny.load(
            AwqExtConfig(zero_point=zero_point, version="marlin", calib_size=4, backend="reference"),
            dtype=torch.float16,
        )
    assert ["GEMM layout" in str(caught[0].message), "steps down to 64" in str(caught[1].message)] == [True, True]
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [config[key] for key in ("quant_method", "bits", "group_size", "zero_point", "version")] == [
        "awq",
        4,
        64,
        True,
        "gemm",
    ]
    tensors = tiny.stored(tmp_path)
    for name in tiny.schemes(model):
        ours = model.get_submodule(name)
        theirs = tiny.autoawq_layer("gemm")(4, 64, ours.in_features, ours.out_features, True, "cpu")
        theirs.load_state_dict({key: tensors[f"{name}.{key}"] for key in theirs.state_dict()})
        x = torch.randn(1, 5, ours.in_features).half()
        assert tiny.distance(ours(x), theirs(x)) < 2e-3
        assert zero_point or (tensors[f"{name}.qzeros"] == 0x88888888 - (1 << 32)).all()


@pytest.mark.parametrize(
    ("family", "kept"),
    [("llava", ("vision_tower", "projector")), ("mixtral", (".gate.",)), ("whisper", ("model.encoder",))],
)
def test_awq_leaves_towers_gates_and_encoders_alone(family, kept, tmp_path):
    model = tiny.load(AwqExtConfig(calibration_data=DATA if family == "mixtral" else batches(family)), family)
    again = tiny.reload(model, tmp_path, family)
    before, after = (
        {k: t for k, t in tiny.stored(f).items() if any(part in k for part in kept)}
        for f in (tiny.source(family), tmp_path)
    )
    assert before and tiny.same_tensors(before, after)
    assert any(key.endswith("qweight") for key in tiny.stored(tmp_path))
    assert torch.equal(tiny.output(again), tiny.output(model))
    plain = tiny.load(None, family)
    assert tiny.share_lost(model, plain) < 0.2 and tiny.error(model, plain) < 0.15


def tokens_used(model):
    return model.config.quantization_config.to_dict()["hf_quant_ext"]["calibration"]["tokens"]


def test_long_samples_are_cut_up_and_short_ones_are_kept():
    model = tiny.load(HqqExtConfig(calibration_data=[tiny.token_ids(1, 300)[0], [5, 6, 7, 8, 9]]))
    assert tokens_used(model) == 305 and "Calibrated on 305 tokens." in str(summary(model))
    model = tiny.load(HqqExtConfig(calibration_data=DATA, calib_size=3))
    assert tokens_used(model) == 3 * 64 and "Only part of the data" in str(summary(model))


def test_ragged_samples_count_in_full_in_any_order_and_padding_does_not():
    long, short = DATA[0, :40], DATA[1, :7]
    padded = {"input_ids": DATA[:2, :40], "attention_mask": torch.arange(40) < torch.tensor([[40], [7]])}
    models = [
        tiny.load(HqqExtConfig(calibration_data=data))
        for data in ([long, short], [short.tolist(), long.numpy()], padded)
    ]
    assert [tokens_used(model) for model in models] == [47] * 3
    assert all(tiny.same_tensors(model.state_dict(), models[0].state_dict()) for model in models)
    assert not tiny.same_tensors(tiny.load(HqqExtConfig(calibration_data=[long])).state_dict(), models[0].state_dict())


def test_experts_that_no_token_chose_are_fed_others_and_reported():
    folder = tiny.without_tokenizer("mixtral", num_local_experts=8, num_experts_per_tok=1)
    with pytest.warns(UserWarning, match=r"\d+ experts were chosen by no token"):
        config = HqqExtConfig(calibration_data=[[4, 5, 6, 7]], modules_to_not_convert=["self_attn"])
        model = tiny.load(config, "mixtral", folder)
    assert "chosen by no token" in str(summary(model))
    plain = tiny.load(None, "mixtral", folder)
    assert tiny.share_lost(model, plain) < 0.3 and tiny.error(model, plain) < 0.2


def test_a_tower_that_the_data_never_reaches_is_reported():
    with pytest.warns(UserWarning, match="No calibration sample reached these layers.*vision_tower"):
        tiny.load(HqqExtConfig(overrides={"vision_tower": {}}, calibration_data=DATA), "llava")
    with tiny.no_warnings():
        tiny.load(HqqExtConfig(overrides={"vision_tower": {}}, calibration_data=[*batches("llava")[:2], DATA]), "llava")


def test_the_seed_alone_decides_self_calibration():
    state = torch.get_rng_state()
    first = tiny.load(AwqExtConfig(calib_size=3))
    assert tokens_used(first) == 3 * 128 and torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    assert tiny.same_tensors(tiny.load(AwqExtConfig(calib_size=3)).state_dict(), first.state_dict())
    assert not tiny.same_tensors(tiny.load(AwqExtConfig(calib_size=3, seed=1)).state_dict(), first.state_dict())


@pytest.mark.parametrize(
    ("family", "data", "said"),
    [
        ("bert", "self", "cannot write its own calibration text. Pass calibration_data"),
        ("whisper", None, "cannot write its own calibration text"),
        ("whisper", DATA, "reads input_features"),
        ("llama", [[1, 2, 999]], "outside this model's vocabulary of 256"),
        ("llama", ["some text"], "no tokenizer loads"),
    ],
)
def test_data_that_does_not_suit_the_model_is_refused_before_its_weights_load(family, data, said, monkeypatch):
    folder = tiny.without_tokenizer(family)
    monkeypatch.setattr("transformers.PreTrainedModel._load_pretrained_model", None)
    with pytest.raises(ValueError, match=said):
        tiny.load(AwqExtConfig(calibration_data=data), family, folder)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_target_bits_favours_the_sensitive_block_and_keeps_fused_layers_alike(family, tmp_path):
    def quieten(tensors):
        for key in tensors:
            if key.startswith("model.layers.1.") and key.endswith(("o_proj.weight", "down_proj.weight", "w2.weight")):
                tensors[key] *= 0.01

    folder = tiny.edited(tiny.source(family), tmp_path / "float", tensors=quieten)
    with tiny.no_warnings():  # which a split set would give
        model = tiny.load(HqqExtConfig(target_bits=3.5, calibration_data=DATA), family, folder)
    rows = [(row.name, row.scheme.bits, torch.Size(row.shape).numel()) for row in summary(model).layers if row.scheme]

    def average(part):
        return sum(bits * size for name, bits, size in rows if part in name) / sum(
            size for name, _, size in rows if part in name
        )

    assert 3.0 < average("layers") <= 3.5 and average("layers.0") > average("layers.1") + 1
    widths = {name: bits for name, bits, _ in rows}
    for first, second in (("q_proj", "v_proj"), ("gate_proj", "up_proj"), ("gate_up_proj", "down_proj")):
        assert all(
            widths[name.replace(first, second)] == bits for name, bits in widths.items() if name.endswith(f".{first}")
        )
    assert torch.equal(tiny.output(tiny.reload(model, tmp_path / "out", family)), tiny.output(model))
