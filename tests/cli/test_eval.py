"""`eval` on models that are not causal language models, and the advice of `eval` and `quantize`."""

import json
import shlex

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy.stats import spearmanr

import tiny
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.evaluation.measures import size_of_loss

ROWS = tiny.token_ids(24, 10, seed=3)
LINES = [" ".join(f"w{n}" for n in row) for row in ROWS.tolist()]
COARSE = HqqExtConfig(2, effort="fast", backend="reference")
pytestmark = pytest.mark.filterwarnings("ignore:Most models lose")


@pytest.fixture
def measured(run, tmp_path, monkeypatch):
    """Quantizes a model coarsely, so that the figures lie well short of perfect. Gives them, and both models."""

    def measure(kind, family, prepare=None, data=None, **changes):
        settings = tiny.FAMILIES[family][1] | {"initializer_range": 0.2} | changes
        model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(family, **settings))
        model.save_pretrained(base := tmp_path / "base")
        (prepare or tiny.tokenizer().save_pretrained)(base)
        type(model).from_pretrained(base, quantization_config=COARSE).save_pretrained(tmp_path / "out")
        (tmp_path / "lines.txt").write_text("\n".join(LINES))
        flags = ["--against", base, "--data", data or tmp_path / "lines.txt", "--json", "--card", "--device", "cpu"]
        figures = json.loads(run("eval", tmp_path / "out", *flags).out)
        return figures, type(model).from_pretrained(tmp_path / "out"), model.eval()

    return measure


def share(same):
    return pytest.approx(same.float().mean().item(), abs=0.02)


def kl(ours, theirs):
    found = [x.flatten(0, -2).log_softmax(-1) for x in (ours, theirs)]
    return pytest.approx(torch.nn.functional.kl_div(*found, reduction="batchmean", log_target=True).item(), rel=0.05)


@pytest.mark.parametrize("mode", ["cls", "mean", "weightedmean"])
def test_an_encoder_is_pooled_as_sentence_transformers_does(measured, mode, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sklearn.neighbors import NearestNeighbors

    def with_pooling(folder):
        words = tiny.tokenizer()
        words.pad_token, words.chat_template = "w0", None
        words.save_pretrained(folder)
        pooled = SentenceTransformer(str(folder), device="cpu")
        pooled[1].pooling_mode = mode
        pooled.save(str(folder), create_model_card=False)

    figures, ours, _ = measured("AutoModel", "bert", with_pooling)
    pooled = SentenceTransformer(str(tmp_path / "base"), device="cpu")
    theirs = pooled.encode(LINES, normalize_embeddings=True)
    pooled[0].model = ours
    ours = pooled.encode(LINES, normalize_embeddings=True)
    cosines = (ours * theirs).sum(1)
    nearest = [NearestNeighbors(n_neighbors=5, metric="cosine").fit(x).kneighbors()[1] for x in (ours, theirs)]
    shared = np.mean([len(set(one) & set(other)) / 5 for one, other in zip(*nearest, strict=True)])
    assert (figures["cosine"], figures["least_cosine"]) == pytest.approx((cosines.mean(), cosines.min()), abs=1e-3)
    assert figures["neighbour_agreement"] == pytest.approx(shared, abs=0.03) and shared < 0.9
    tiny.load(None, "bert", tmp_path / "out").save_pretrained(tmp_path / "again")
    assert f"| {figures['cosine']:.4f} |" in (tmp_path / "again/README.md").read_text()


@pytest.mark.parametrize("kind", ["AutoModelForSequenceClassification", "AutoModelForTokenClassification"])
def test_a_classifier(measured, kind):
    figures, *models = measured(kind, "bert", num_labels=9)
    ours, theirs = (model(ROWS).logits for model in models)
    assert (
        figures["label_agreement"] == share(ours.argmax(-1) == theirs.argmax(-1)) and figures["label_agreement"] < 0.9
    )
    assert (figures["kl"], figures["samples"], figures["loss"]) == (kl(ours, theirs), 24, "large")


def test_each_of_several_labels_is_a_choice_of_its_own(measured):
    options = {"num_labels": 9, "problem_type": "multi_label_classification"}
    figures, *models = measured("AutoModelForSequenceClassification", "bert", **options)
    ours, theirs = (model(ROWS).logits > 0 for model in models)
    assert figures["label_agreement"] == share(ours == theirs)


def test_a_masked_model_is_judged_on_its_blanks(measured):
    def with_mask(folder):
        words = tiny.tokenizer()
        words.mask_token = "<image>"
        words.save_pretrained(folder)

    figures, *models = measured("AutoModelForMaskedLM", "bert", with_mask)
    blanked = ROWS.index_fill(1, torch.tensor(2), tiny.IMAGE_TOKEN)
    assert figures["kl"] == kl(*(model(blanked).logits[:, 2] for model in models))


def test_clip_is_measured_on_the_tower_that_reads_the_data(measured):
    figures, *models = measured("AutoModel", "clip")
    ours, theirs = (model.get_text_features(ROWS).pooler_output for model in models)
    assert figures["cosine"] == pytest.approx(torch.cosine_similarity(ours, theirs).mean().item(), abs=1e-3)
    assert figures["cosine"] < 0.99


def test_a_reranker_scores_pairs(measured):
    figures, *models = measured("AutoModelForSequenceClassification", "bert", num_labels=1)
    pairs = torch.cat([torch.cat([ROWS[:-1, :8], texts], 1) for texts in (ROWS[:-1], ROWS[1:])])
    scores = [model(pairs).logits.detach().flatten() for model in models]
    assert figures["correlation"] == pytest.approx(spearmanr(*scores).statistic, abs=0.01) and "kl" not in figures


def test_an_encoder_decoder_is_led_through_what_its_base_writes(measured):
    figures, ours, theirs = measured("AutoModelForSeq2SeqLM", "bart", max_position_embeddings=12, init_std=0.2)
    written = theirs.generate(ROWS, max_length=12)
    assert not (written[:, 1:-1] == 2).any()
    logits = [model(ROWS, decoder_input_ids=written[:, :-1]).logits for model in (ours, theirs)]
    assert figures["kl"] == kl(*logits)
    assert figures["top_token_agreement"] == share(logits[0].argmax(-1) == logits[1].argmax(-1))
    assert figures["same_outputs"] == share((ours.generate(ROWS, max_length=12) == written).all(1))
    assert figures["same_outputs"] < figures["output_overlap"] < 1


def test_a_model_that_reads_pictures(measured, run, tmp_path):
    pictures = np.random.default_rng(0).integers(0, 255, (8, 16, 16, 3), np.uint8)
    (tmp_path / "pictures").mkdir()
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"pictures/{number}.png")
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    options = {"data": tmp_path / "pictures", "num_labels": 9}
    figures, *models = measured("AutoModelForImageClassification", "vit", processor.save_pretrained, **options)
    assert figures["kl"] == kl(*(model(**processor(list(pictures), return_tensors="pt")).logits for model in models))
    assert "folder of pictures" in run("eval", tmp_path / "out", "--against", tmp_path / "base", status=1).err


@pytest.mark.parametrize(
    ("figures", "word"),
    [
        ({"kl": 0.01, "label_agreement": 0.99}, "small"),
        ({"kl": 0.01, "label_agreement": 0.95}, "moderate"),
        ({"cosine": 0.999, "neighbour_agreement": 0.5}, "large"),
        ({"kl": float("nan")}, "large"),
    ],
)
def test_the_worst_figure_decides_the_verdict(figures, word):
    assert size_of_loss(figures) == word


def advice_in(printed):
    return [shlex.split(line, comments=True) for line in printed.splitlines() if line.startswith("  --")]


def test_advice_can_be_pasted_loses_less_and_is_served(run, tmp_path):
    def louder(tensors):
        tensors |= {key: tensor * 12 for key, tensor in tensors.items() if "proj.weight" in key or "head" in key}

    source = tiny.edited(tiny.reading_bytes("llama", tmp_path / "plain"), tmp_path / "source", tensors=louder)
    (text := tmp_path / "text.txt").write_text(
        "Nothing here is in the built-in text, which is about other things. " * 4
    )
    narrow = {f"layers.1.self_attn.{name}_proj": {"nbits": 2} for name in "qkv"}
    flags = ["--effort", "fast", "--overrides", json.dumps(narrow)]

    def quantized(*more):
        printed = run("quantize", source, tmp_path / "out", "--overwrite", *flags, *more).out
        return printed, json.loads(run("eval", tmp_path / "out", "--against", source, "--text", text, "--json").out)

    printed, before = quantized()
    advice = [shlex.split(line) for line in before["advice"]]
    assert [line[0] for line in advice] == ["--effort", "--overrides", "--group-size", "--nbits", "--rotate"]
    assert advice_in(printed)[0] == ["--effort", "balanced"]
    for line in advice:
        assert quantized(*line)[1]["kl"] < before["kl"], line
        # This model has biases, and the advice to rotate says that it costs readers.
        assert json.loads(run("inspect", tmp_path / "out", "--json").out)["vllm"]["opens"] == (line != ["--rotate"])


def test_rotation_and_the_trellis_are_offered_where_they_can_be_pasted(run, tmp_path):
    source = tiny.source("mistral", num_key_value_heads=4)

    def advice(*flags):
        return advice_in(run("quantize", source, tmp_path / "out", "--overwrite", *flags).out)

    offered = advice("--nbits", 3)[:2]
    assert offered == [["--method", "trellis", "--nbits", "3"], ["--rotate"]]
    for line in offered:
        assert not any(again in offered for again in advice("--nbits", 3, *line))
    assert advice("--nbits", 3, "--group-size", 32)[0] == ["--rotate"]
    assert [line for line in advice("--nbits", 3, "--effort", "fast") if line in offered] == [["--rotate"]]


def test_a_peak_is_widened_with_its_siblings_and_nothing_is_offered_that_would_be_refused():
    from hf_quant_ext.evaluation.advice import Adviser

    model = tiny.load(HqqExtConfig(effort="fast"))
    errors = dict.fromkeys(tiny.schemes(model), 0.1) | {"model.layers.1.self_attn.k_proj": 0.5}
    [wider] = [
        a.arguments["overrides"] for a in Adviser(model, tiny.load()).to_lose_less(errors) if "--over" in a.flags
    ]
    assert wider == {f"model.layers.1.self_attn.{name}_proj": {"nbits": 8} for name in "qkv"}
    # vLLM has its own names for BERT's attention, and so needs one scheme for all layers.
    model = tiny.load(HqqExtConfig(effort="fast"), "bert")
    errors = dict.fromkeys(tiny.schemes(model), 0.1) | {"encoder.layer.1.output.dense": 0.5}
    assert not any("--over" in advice.flags for advice in Adviser(model, tiny.load(None, "bert")).to_lose_less(errors))
    # It takes no quantized embedding, and the command no head that it is told to skip.
    for family, skip, expected in (
        ("llama", [], [("--lm-head-bits 8", False), ("--embedding-bits 8", True)]),
        ("gemma", [], [("--lm-head-bits 8 --embedding-bits 8", True)]),
        ("gemma", "lm_head", []),
    ):
        model = tiny.load(HqqExtConfig(effort="fast", modules_to_not_convert=skip), family)
        offered = Adviser(model, tiny.load(None, family)).to_shrink()
        assert [(advice.flags, "vLLM" in advice.effect) for advice in offered] == expected


def test_the_command_names_the_flag_for_a_large_tower(run, tmp_path):
    source, flags = tiny.source("llava"), ["--effort", "fast", "--overwrite"]
    [line] = [line for line in advice_in(run("quantize", source, tmp_path / "a", *flags).out) if "vision" in str(line)]
    run("quantize", source, tmp_path / "b", *flags, *line)
    assert tiny.weight_bytes(tmp_path / "b") < 0.8 * tiny.weight_bytes(tmp_path / "a")


def test_the_base_is_the_recorded_one_or_an_adapter(run, tmp_path, monkeypatch):
    from peft import LoraConfig, get_peft_model

    source = tiny.with_tokenizer("llama", tmp_path / "models--some-org--tiny/snapshots/abc")
    monkeypatch.setattr("hf_quant_ext.checkpoints.folders.download", lambda name, *_: {"some-org/tiny": source}[name])
    lesson = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(tiny.load(folder=source), lesson).save_pretrained(tmp_path / "lesson")
    for name, out in ((source, "plain"), (tmp_path / "lesson", "tuned")):
        run("quantize", name, tmp_path / out, "--nbits", 8, "--effort", "fast")

    def figures(out, *more):
        return json.loads(run("eval", tmp_path / out, "--tokens", 16, "--json", *more).out)

    assert figures("plain")["kl"] == figures("plain", "--against", source)["kl"] > 0
    assert "adapter's folder with --against" in run("eval", tmp_path / "tuned", status=1).err
    assert figures("tuned", "--against", tmp_path / "lesson")["kl"] < figures("tuned", "--against", source)["kl"] / 100


def test_a_quantized_tower_is_measured_on_pictures_or_named_as_unmeasured(run, tmp_path):
    base = tiny.edited(tiny.source("llava"), tmp_path / "base")
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}w8"
    tiny.save_processor("LlavaProcessor", base, image_processor=pictures, chat_template=template, **settings)
    (tmp_path / "pictures").mkdir()
    for number, picture in enumerate(np.random.default_rng(0).integers(0, 255, (3, 16, 16, 3), np.uint8)):
        Image.fromarray(picture).save(tmp_path / f"pictures/{number}.png")
    found = {}
    for name, bits in (("coarse", 2), ("fine", 8)):
        overrides = json.dumps({"vision_tower": {"nbits": bits}})
        run("quantize", base, tmp_path / name, "--nbits", 8, "--effort", "fast", "--overrides", overrides)
        flags = ("--against", base, "--data", tmp_path / "pictures", "--json")
        found[name] = json.loads(run("eval", tmp_path / name, *flags).out)
    assert found["coarse"]["kl"] > 5 * found["fine"]["kl"] and not found["coarse"]["unmeasured"]
    said = run("eval", tmp_path / "coarse", "--against", base, "--tokens", 16, "--card").out
    assert "vision_tower unmeasured" in said and "unmeasured" in (tmp_path / "coarse/README.md").read_text()


def test_the_verdict_says_that_fp4_activations_were_not_measured(run, tmp_path):
    run("quantize", tiny.source(), tmp_path, "--method", "nvfp4", "--quantize-activations", "--calib-size", 1)
    said = run("eval", tmp_path, "--against", tiny.source(), "--tokens", 64).out
    assert "FP4 activations unmeasured" in " ".join(said.split())


def test_a_quantized_source_can_be_the_base(run, tmp_path):
    tiny.load(config=HqqExtConfig(8, effort="fast")).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    run("quantize", base, tmp_path / "out", "--effort", "fast")
    figures = json.loads(run("eval", tmp_path / "out", "--against", base, "--tokens", 64, "--json").out)
    errors = figures["layer_errors"].values()
    assert len(errors) == 14 and all(0.03 < error < 0.2 for error in errors)
