import re
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard

import tiny
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.checkpoints.origin import Origin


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


@pytest.mark.parametrize("through_save", [False, True])
def test_a_push_carries_the_card_and_keeps_the_repositorys_text(from_the_hub, through_save, tmp_path, monkeypatch):
    from huggingface_hub import HfApi

    pushed = {}

    def commit(self, *_, operations, **__):
        pushed.update({op.path_in_repo: open(op.path_or_fileobj, "rb").read() for op in operations})  # noqa: SIM115

    monkeypatch.setattr(HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="me/small"))
    monkeypatch.setattr(HfApi, "create_commit", commit)
    monkeypatch.setattr(ModelCard, "load", lambda *_, **__: ModelCard("---\nlicense: mit\n---\nWritten on the Hub."))
    from_the_hub.save_pretrained(tmp_path / "small", push_to_hub=True) if through_save else from_the_hub.push_to_hub(
        "me/small"
    )
    written = ModelCard(pushed["README.md"].decode())
    assert (
        "model.safetensors" in pushed
        and written.data.license == "mit"
        and written.data.base_model == "some-org/tiny_model"
    )
    assert "Written on the Hub." in written.text and 'checkpoint = "me/small"' in written.text
