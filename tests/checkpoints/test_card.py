import functools
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import yaml
from huggingface_hub import CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import EntryNotFoundError
from transformers.utils.hub import create_and_tag_model_card

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig, quantize
from hf_quant_ext.checkpoints.card.origin import Origin


def card(model, folder):
    model.save_pretrained(folder)
    return ModelCard.load(folder / "README.md")


@pytest.fixture
def from_the_hub(tmp_path):
    """A model as the Hub's cache holds it."""
    folder = tiny.edited(tiny.source(), tmp_path / "models--some-org--tiny_model/snapshots/abc")
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: 'no: really'\n---\nThe base model's card.")
    return tiny.load(
        HqqExtConfig(modules_to_not_convert=["down_proj"], calibration_data=tiny.token_ids()), folder=folder
    )


def test_what_a_card_says(from_the_hub, tmp_path):
    written = card(from_the_hub, tmp_path / "out")
    data = written.data.to_dict()
    assert (data["base_model"], data["base_model_relation"]) == ("some-org/tiny_model", "quantized")
    assert (data["license"], data["license_name"]) == ("other", "no: really")
    assert {"hqq", "compressed-tensors", "quantized"} <= set(data["tags"])
    assert re.search(r"down\\_proj \| floating point \(modules\\_to\\_not\\_convert\)", written.text)
    assert "4-bit, group 64, int zeros" in written.text and "24 tokens" in written.text
    assert str(tmp_path) not in written.content + (tmp_path / "out/config.json").read_text()
    assert card(tiny.load(folder=tmp_path / "out"), tmp_path / "again").content == written.content


@pytest.mark.parametrize("family", ["llama", "bert", "whisper"])
def test_the_snippet_runs_and_a_local_source_stays_private(family, tmp_path, monkeypatch):
    written = card(tiny.load(HqqExtConfig(zero_point="float"), family), tmp_path)
    assert "base_model" not in written.data.to_dict() and tiny.source(family).name not in written.content
    assert "| Opens in stock transformers | no, " in written.text
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", written.text, re.DOTALL)[1], scope)
    assert tiny.schemes(scope["model"])


@pytest.mark.parametrize("chats", [True, False])
def test_the_snippet_uses_the_tokenizer_beside_the_model_and_its_template(chats, run, tmp_path, monkeypatch):
    source = tiny.with_tokenizer("llama", tmp_path / "source")
    if not chats:
        (source / "chat_template.jinja").unlink()
    run("quantize", source, tmp_path / "out", "--effort", "fast")
    monkeypatch.chdir(tmp_path / "out")
    text, scope = Path("README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], scope)
    assert (scope["inputs"]["input_ids"][0, 0] == 9) == chats and "pip install" not in text
    assert r"| model.layers.\*.mlp.up\_proj | 4-bit, group 64, int zeros | 2 | 9.3 kB |" in text


def test_the_bases_task_and_languages_are_kept_also_after_a_reload(tmp_path):
    source = tiny.edited(tiny.source(), tmp_path / "source")
    (source / "README.md").write_text("---\npipeline_tag: text-generation\nlanguage: [en, no]\n---\n")
    card(tiny.load(HqqExtConfig(), folder=source), tmp_path / "first")
    (tmp_path / "first/README.md").unlink()
    data = card(tiny.load(folder=tmp_path / "first"), tmp_path / "second").data
    assert (data.pipeline_tag, data.language) == ("text-generation", ["en", "no"])


def test_a_tied_weight_counts_once(tmp_path):
    assert (
        r"| lm\_head | floating point (output head) | 1 | tied |"
        in card(tiny.load(HqqExtConfig(), "gemma"), tmp_path).text
    )


def test_sentence_transformers_is_named_by_both_routes(run, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    words = tiny.tokenizer()
    words.pad_token, words.chat_template = "w0", None
    words.save_pretrained(source := tiny.edited(tiny.source("bert"), tmp_path / "source"))
    (source / "README.md").write_text("---\nlibrary_name: transformers\n---\nThe float model's card.")
    model = SentenceTransformer(str(source), device="cpu")
    model.save(str(source), create_model_card=False)
    run("quantize", source, tmp_path / "command", "--effort", "fast")
    model = SentenceTransformer(str(source), device="cpu")
    quantize(model, HqqExtConfig(effort="fast")).save_pretrained(str(tmp_path / "function"))
    for route in ("command", "function"):
        monkeypatch.chdir(tmp_path / route)
        written, scope = ModelCard.load(Path("README.md")), {}
        exec(re.search(r"```python\n(.*?)```", written.text, re.DOTALL)[1], scope)
        assert written.data.library_name == "sentence-transformers"
        assert isinstance(scope["model"], SentenceTransformer) and tiny.schemes(scope["model"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_existing_card_is_kept_and_our_part_is_replaced(encoding, tmp_path):
    (tmp_path / "README.md").write_bytes(
        "---\r\nlanguage: [fr]\r\ntags: [mine]\r\n---\r\n# Mon modèle {{ x }}\r\n".encode(encoding)
    )
    card(tiny.load(HqqExtConfig()), tmp_path)
    with (tmp_path / "README.md").open("a") as file:
        file.write("\nA closing word.\n")
    written = card(tiny.load(HqqExtConfig(nbits=8, zero_point="float")), tmp_path)
    assert written.text.strip().startswith("# Mon modèle {{ x }}") and written.text.strip().endswith("A closing word.")
    assert written.text.count("## Quantization") == 1 and "| 4-bit" not in written.text
    assert written.data.language == ["fr"] and written.data.tags == [
        "mine",
        "hf-quant-ext",
        "quantized",
        "hqq",
        "hqq_ext",
    ]


def test_a_card_that_cannot_be_read_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_text(broken := "---\nkey: [unclosed\n---\nMine.")
    with pytest.warns(UserWarning, match="left as it is"):
        tiny.load(HqqExtConfig()).save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == broken


def test_names_stay_text(tmp_path):
    model = tiny.load(HqqExtConfig())
    model.hf_quantizer.origin = Origin("no")
    model.hf_quantizer.facts["kept"] = {"<b>a|b</b>\n# [c](d)": ["lm_head"]}
    written = card(model, tmp_path)
    assert written.data.base_model == "no"
    assert r"(\<b\>a\|b\</b\> \# \[c\](d))" in written.text


METADATA = """# A comment.
language: [no]
version: 1.10
tags:
    - no  # Norwegian
model-index:
- name: first
  results: []
- name: second
  results: []
base_model: someone/else
"""


def test_metadata_that_we_did_not_write_stays_as_it_is(from_the_hub, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{METADATA}---\nMine.  \n")
    for _ in range(2):
        from_the_hub.save_pretrained(tmp_path)
        lines = iter((text := (tmp_path / "README.md").read_text()).splitlines())
        assert all(line in lines for line in [*METADATA.splitlines(), "Mine.  "])
        data = yaml.load(text.split("---")[1], yaml.BaseLoader)
        assert data["tags"] == ["no", "hf-quant-ext", "quantized", "hqq", "compressed-tensors"]
        assert "base_model_relation" not in data


@pytest.mark.parametrize("tags", ["tags:", "tags: []", "tags: one", "tags: ['no', fp8]", "tags:\n- fp8", "  a: b"])
def test_tags_in_any_spelling(tags, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{tags}\n---\n")
    given = yaml.safe_load(tags).get("tags") or []
    card(tiny.load(HqqExtConfig(zero_point="float")), tmp_path)
    expected = [
        *([given] if isinstance(given, str) else given),
        "hf-quant-ext",
        "quantized",
        "hqq",
        "compressed-tensors",
    ]
    assert card(tiny.load(HqqExtConfig()), tmp_path).data.tags == expected


def test_text_after_a_lost_end_comment_is_kept(tmp_path):
    model, path = tiny.load(HqqExtConfig()), tmp_path / "README.md"
    path.write_text(card(model, tmp_path).content.replace("<!-- hf-quant-ext: end -->", "My own findings."))
    with pytest.warns(UserWarning, match="only one of the comments"):
        card(model, tmp_path)
    assert "My own findings." in card(model, tmp_path).text and path.read_text().count("## Quantization") == 2


@pytest.mark.parametrize("filled", [False, True])
def test_the_hubs_blank_form_goes_unless_someone_has_written_in_it(filled, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelCard, "load", Mock(side_effect=EntryNotFoundError("none")))
    form = create_and_tag_model_card("me/new").content
    (tmp_path / "README.md").write_text(form.replace("[More Information Needed]", "By me.", filled))
    tiny.load(HqqExtConfig()).save_pretrained(tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert ("By me." in text) == ("More Information Needed" in text) == filled


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `cards` hold each repository's README, or an error to raise. Its `files` are what was pushed."""
    state = SimpleNamespace(cards={"me/small": "---\nlanguage: [no]\n---\nWritten on the Hub."}, files={}, tokens=[])
    state.commits = 0

    def download(repo_id, name, token, revision):
        state.tokens.append(token)
        if isinstance(state.cards[repo_id], Exception):
            raise state.cards[repo_id]
        (path := tmp_path / repo_id.replace("/", "-")).write_text(state.cards[repo_id])
        return path

    def commit(self, *_, operations, **__):
        state.commits += 1
        for operation in operations:
            if isinstance(operation, CommitOperationDelete):
                del state.files[operation.path_in_repo]
            else:
                state.files[operation.path_in_repo] = Path(operation.path_or_fileobj).read_bytes()

    def pushed_file(self, repo_id, name, **_):
        (path := tmp_path / f"pushed-{name}").write_bytes(state.files[name])
        return path

    monkeypatch.setattr(HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="me/small"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # so that no call gets past the mock
    monkeypatch.setattr(HfApi, "create_commit", commit)
    monkeypatch.setattr(HfApi, "list_repo_files", lambda *_, **__: list(state.files))
    monkeypatch.setattr(HfApi, "hf_hub_download", pushed_file)
    monkeypatch.setattr(ModelCard, "load", lambda *_, **__: ModelCard(state.cards["me/small"]))
    monkeypatch.setattr("hf_quant_ext.checkpoints.card.readme.hf_hub_download", download)
    return state


@pytest.mark.parametrize("through_save", [False, True])
def test_a_push_carries_the_card_and_keeps_the_repositorys_text(hub, through_save, tmp_path):
    model, local = tiny.load(HqqExtConfig()), tmp_path / "small"
    model.hf_quantizer.origin, hub.cards["org/gated"] = Origin("org/gated"), "---\nlicense: mit\n---"
    local.mkdir()
    (local / "README.md").write_text("Written here.")
    if through_save:
        model.save_pretrained(local, push_to_hub=True, token="mine")
    else:
        model.push_to_hub("me/small", token="mine")
    written = ModelCard(text := hub.files["README.md"].decode())
    assert "model.safetensors" in hub.files and (written.data.license, written.data.base_model) == ("mit", "org/gated")
    assert "Written on the Hub." in text and "language: [no]" in text and 'checkpoint = "me/small"' in text
    assert hub.tokens == ["mine"] * 2 and "Written here." in (local / "README.md").read_text()


@pytest.mark.parametrize("sizes", [("1GB", "30KB"), ("30KB", "1GB")])
def test_a_push_removes_what_a_loader_would_take_for_the_new_model(hub, sizes, tmp_path):
    tiny.load(HqqExtConfig(8)).push_to_hub("me/small", max_shard_size=sizes[0])
    stale = ["pytorch_model.bin", "model.fp16.safetensors", "adapter_config.json", "adapter_model.safetensors"]
    kept = ["tokenizer.json", "onnx/model.onnx", "older/model.safetensors"]
    hub.files |= dict.fromkeys([*stale, *kept], b"{}")
    model = tiny.load(HqqExtConfig())
    model.push_to_hub("me/small", max_shard_size=sizes[1])
    model.save_pretrained(tmp_path / "fresh", max_shard_size=sizes[1])
    assert hub.files.keys() == {*tiny.contents(tmp_path / "fresh"), *kept} and hub.commits == 2


def test_a_base_card_that_cannot_be_fetched_costs_one_line(hub):
    model = tiny.load(HqqExtConfig())
    model.hf_quantizer.origin, hub.cards["org/base"] = Origin("org/base"), type("ProxyError", (Exception,), {})("403")
    with pytest.warns(UserWarning, match=r"^The model card of org/base could not be fetched \(ProxyError: 403\)\.$"):
        model.push_to_hub("me/small")
    assert "model.safetensors" in hub.files


@pytest.mark.parametrize(
    ("kind", "calibrated", "algorithms"),
    [
        (functools.partial(HqqExtConfig, effort="fast"), False, "HQQ on searched ranges"),
        (HqqExtConfig, False, "GPTQ on searched ranges, with error compensation"),
        (HqqExtConfig, True, "AWQ scaling, then GPTQ on searched ranges, with error compensation"),
        (AwqExtConfig, True, "AWQ scaling, then GPTQ on searched ranges, with error compensation"),
        (W8A8ExtConfig, False, "round-to-nearest"),
        (W8A8ExtConfig, True, "SmoothQuant, then GPTQ on searched ranges"),
        (Fp8ExtConfig, True, "GPTQ on searched ranges"),
    ],
)
def test_it_names_the_algorithms_also_after_a_reload(kind, calibrated, algorithms, tmp_path):
    model = tiny.load(kind(calibration_data=tiny.token_ids(10, 64) if calibrated else None))
    tiny.reload(model, tmp_path / "first").save_pretrained(tmp_path / "second")
    for name in ("first", "second"):
        assert f"| Method | {algorithms} |" in (tmp_path / name / "README.md").read_text()
