"""The same twenty paragraphs, in every form that people keep data in."""

import bz2
import csv
import gzip
import io
import json
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoTokenizer, BertConfig, BertModel, WhisperFeatureExtractor

import tiny
from hf_quant_ext import AwqExtConfig, HqqExtConfig, summary
from hf_quant_ext.calibration import engine
from hf_quant_ext.data import chats, sources
from hf_quant_ext.data.samples import prepare_batch

pd, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")

IDS = [[10 + (7 * n + 3 * at * at) % 240 for at in range(30 + n)] for n in range(20)]
TEXTS = [" ".join(f"w{token}" for token in row) for row in IDS]
THIRDS = [[" ".join(text.split()[a:b]) for a, b in ((0, 9), (9, 20), (20, None))] for text in TEXTS]
PAIRS = [(first, f"{second} {third}") for first, second, third in THIRDS]
TAGS = {"id": "doc-7", "label": 1, "tags": ["w4", "w5 w6"], "url": "https://example.org/w4", "split": "w4"}


def turns(pair, role="role", content="content", names=("user", "assistant")):
    return [{role: name, content: said} for name, said in zip(names, pair, strict=True)]


def padded(token, side="right"):
    return pad_sequence(list(map(torch.tensor, IDS)), True, token, side)


def tokenized(rows=IDS):
    return datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": [[int(i > 0) for i in r] for r in rows]})


RECORDS = {
    "text": [{"text": text, **TAGS} for text in TEXTS],
    "text beside null messages": [{"messages": None, "text": text} for text in TEXTS],
    "unknown names": [{"premise": a, "hypothesis": b, "label": 0} for a, b in PAIRS],
    "prompt and completion": [{"completion": b, "prompt": a} for a, b in PAIRS],
    "question and answer": [{"question": a, "answer": b} for a, b in PAIRS],
    "alpaca": [{"instruction": a, "input": b, "output": c} for a, b, c in THIRDS],
    "alpaca with text": [{"instruction": a, "input": "", "output": b, "text": f"{a} {b}"} for a, b in PAIRS],
    "dolly": [{"instruction": a, "context": b, "response": c, "category": "closed qa"} for a, b, c in THIRDS],
    "chat": [{"prompt": pair[0], "prompt_id": "f0", "messages": turns(pair)} for pair in PAIRS],
    "sharegpt": [{"id": "x", "conversations": turns(pair, "from", "value", ("human", "gpt"))} for pair in PAIRS],
    "chat in two fields": [{"prompt": turns(pair)[:1], "completion": turns(pair)[1:]} for pair in PAIRS],
    "nested": [{"question": a, "answers": {"text": [b], "start": [3]}} for a, b in PAIRS],
}
COLLECTIONS = {
    "DataFrame": lambda: pd.DataFrame({"text": TEXTS, "label": 0}),
    "DataFrame without names": lambda: pd.DataFrame(TEXTS),
    "DataFrame with gaps": lambda: pd.DataFrame({"text": [*TEXTS, None], "score": 0.5}).convert_dtypes(),
    "DataFrame of ids": lambda: tokenized().to_pandas(),
    "Series": lambda: pd.Series([*TEXTS, None], index=range(5, 26)),
    "array": lambda: np.array(TEXTS),
    "Arrow table": lambda: datasets.Dataset.from_list(RECORDS["text"]).data.table,
    "dict of columns": lambda: {"prompt": [a for a, _ in PAIRS], "completion": [b for _, b in PAIRS]},
    "dict of texts": lambda: {f"doc{n}": text for n, text in enumerate(TEXTS)},
    "pairs with labels": lambda: [(text, 1) for text in TEXTS],
    "Dataset's column": lambda: datasets.Dataset.from_dict({"text": TEXTS})["text"],
    "Dataset as tensors": lambda: datasets.Dataset.from_dict({"text": TEXTS, "y": [0.5] * 20}).with_format("torch"),
    "IterableDataset": lambda: datasets.Dataset.from_list(RECORDS["chat"]).to_iterable_dataset(),
    "DatasetDict": lambda: datasets.DatasetDict(
        test=datasets.Dataset.from_dict({"text": ["w4 w4"]}), train=datasets.Dataset.from_dict({"text": TEXTS})
    ),
    "DataLoader of texts": lambda: DataLoader(TEXTS, 8),
    "DataLoader of chats": lambda: DataLoader(RECORDS["chat"], 8),
    "DataLoader of ragged ids": lambda: DataLoader(tokenized(), 8, shuffle=True),
    "DataLoader of padded ids": lambda: DataLoader(tokenized(padded(0).tolist()), 8),
    "DataLoader that collates": lambda: DataLoader(IDS, 8, collate_fn=list),
    "padded": lambda: padded(0),
    "padded on the left": lambda: padded(0, "left").numpy(),
    "padded with the end token": lambda: {"input_ids": padded(2).tolist()},
}


class Enough(Exception):
    pass


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.with_tokenizer("llama", tmp_path_factory.mktemp("source"))


@pytest.fixture
def batches_of(source, monkeypatch):
    """What calibration would run on."""

    def stop(self, *_):
        raise Enough(self.data.given)

    def batches(data, family="llama", folder=source, **options):
        with pytest.raises(Enough) as caught:
            tiny.load(HqqExtConfig(calibration_data=data), family, folder, **options)
        return caught.value.args[0]

    monkeypatch.setattr(engine.Calibration, "run", stop)
    return batches


def is_whole(batches):
    """Every token once, in order, apart from the marks of the chat template and the cuts between fields."""
    rows = [[token for token in row if token not in (8, 9)] for batch in batches for row in batch["input_ids"].tolist()]
    spelled = [" ".join(f"w{token}" for token in row) for row in rows]
    in_order = all(
        len(row) > 50 or any(text in whole for whole in TEXTS) for row, text in zip(rows, spelled, strict=True)
    )
    return in_order and sorted(token for row in rows for token in row) == sorted(token for row in IDS for token in row)


@pytest.mark.parametrize("name", COLLECTIONS)
def test_collections(name, batches_of):
    assert is_whole(batches_of(COLLECTIONS[name]()))


@pytest.mark.parametrize("name", RECORDS)
def test_records_in_memory_and_in_files(name, batches_of, tmp_path):
    records, lines = RECORDS[name], "\n".join(map(json.dumps, RECORDS[name])).encode()
    expected, table = sources.checked(records), datasets.Dataset.from_list(records)
    assert is_whole(batches_of(records))
    files = {
        "a.jsonl": lines,
        "lines.json": lines,
        "a.json": json.dumps({"version": "1.0", "rows": records}, indent=1).encode("utf-16"),
        "a.jsonl.gz": gzip.compress(lines),
        "a.JSON.bz2": bz2.compress(lines),
    }
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)
    table.to_parquet(tmp_path / "a [1].parquet")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "saved")
    for data in (*tmp_path.iterdir(), table, table.to_pandas()):
        assert sources.checked(data) == expected, data


def test_tables_folders_and_lists_of_files(batches_of, tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["My export"], [], ["id", "Question", "Answer"], *([7, *pair] for pair in PAIRS)])
    (tmp_path / "one.json").write_text(json.dumps({"text": " ".join(TEXTS), "tags": ["w4", "w5"]}))
    for number, text in enumerate(TEXTS):
        (tmp_path / f"notes/{number % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"notes/{number % 2}/{number}.{'txt' if number % 3 else 'md'}").write_text(text)
    names = [str(path) for path in tmp_path.glob("notes/*/*")]
    (tmp_path / "notes/.DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (tmp_path / "notes/README.md").write_text("w4 w4")
    for data in (tmp_path / "pairs.csv", tmp_path / "one.json", tmp_path / "notes", names, tmp_path.glob("notes/*/*")):
        assert is_whole(batches_of(data)), data
    with pytest.raises(FileNotFoundError, match=r"a\.txt does not exist"):
        HqqExtConfig(calibration_data=["a.txt"])
    assert sources.checked(["a.txt", "Some text."]).items == ["a.txt", "Some text."]


def test_a_data_set_on_the_hub(monkeypatch, tmp_path):
    asked, rows = [], datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset()

    def load_dataset(name, subset, split, streaming):
        asked.append((name, subset, split, streaming))
        if name == "no/such":
            raise datasets.exceptions.DatasetNotFoundError("It is not there.")
        return rows if split else datasets.IterableDatasetDict(train=rows)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert sources.checked("org/texts").items == sources.checked("org/texts:en-v1:test").items == TEXTS
    assert asked == [("org/texts", None, None, True), ("org/texts", "en-v1", "test", True)]
    with pytest.raises(FileNotFoundError, match=r"nor a data set that loads from the Hub \(It is not there"):
        sources.checked("no/such")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    for path in ("private/notes", "other/notes.txt"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            sources.checked(path)
    assert len(asked) == 3


def test_without_the_datasets_library(monkeypatch, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"Some text."))
    (tmp_path / "a.parquet").touch()
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert sources.checked(tmp_path / "a.txt.gz").items == ["Some text."]
    with pytest.raises(ImportError, match=r"a \.parquet file, needs datasets.*pip install datasets"):
        sources.checked(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (lambda: pd.DataFrame({"code": ["a7"], "score": [1]}), "has the fields code, score"),
        (lambda: [{"text": b"w5 w6"}], "The field text of sample 1"),
        (lambda: list(DataLoader(tokenized(padded(0).tolist()), 8)), "a tensor for each position"),
        (lambda: next(iter(DataLoader(tokenized(padded(0).tolist()), 8))), "a tensor for each position"),
        (lambda: TensorDataset(padded(0), padded(0) > 0), "may be masks or labels"),
        (lambda: {"input_ids": padded(0), "attention_mask": padded(0)[:3]}, "does not have the shape"),
        (lambda: b"some bytes", "not a bytes"),
        (lambda: "One line.\nAnother.", "Put text itself in a list"),
        (lambda: type("Frame", (list,), {"columns": ["text"]})(["text"]), "Pass a column of it"),
    ],
)
def test_what_is_not_understood_is_refused(data, said):
    with pytest.raises(ValueError, match=said):
        AwqExtConfig(calibration_data=data())


def test_very_little_text_is_pointed_out(source):
    with pytest.warns(UserWarning, match="Only 3 tokens of calibration_data .* They begin 'w5 w6 w7'"):
        tiny.load(HqqExtConfig(calibration_data=["w5 w6 w7"]), folder=source)
    with tiny.no_warnings():
        assert summary(tiny.load(HqqExtConfig(calibration_data=TEXTS), folder=source)).notes == [
            "Calibrated on 790 tokens."
        ]


@pytest.mark.filterwarnings("ignore:Only")
@pytest.mark.parametrize("rows", [[[1, 5, 6, 2], [1, 5, 2]], [[0, 5, 7], [5, 6, 2]]])
def test_marks_that_are_part_of_the_text_are_not_taken_for_padding(rows, batches_of):
    folder = tiny.source(pad_token_id=None)
    with_padding = [row + [2] * (4 - len(row)) for row in rows] if rows[0][0] else rows
    found = [row for batch in batches_of(with_padding, folder=folder) for row in batch["input_ids"].tolist()]
    assert sorted(found) == sorted(rows)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages if m.role == 'user' %}w9 {{ m.content }} {% endfor %}",
        "{% for m in messages %}w9 {% for part in m.content %}{{ part.text }}{% endfor %} {% endfor %}",
        "{{ raise_exception('Roles must alternate') }}",
        None,
    ],
)
@pytest.mark.filterwarnings("ignore:The chat template refuses")
def test_no_template_loses_what_was_said(template, source, batches_of, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tiny.edited(tiny.without_tokenizer(), tmp_path))
    assert is_whole(batches_of(RECORDS["sharegpt"], folder=tmp_path))


def test_sharegpt_speakers_become_roles():
    assert chats.as_chat(RECORDS["sharegpt"][0]["conversations"]) == turns(PAIRS[0])


@pytest.mark.parametrize("place", ["subfolder", "revision"])
def test_the_tokenizer_comes_from_where_the_weights_did(place, batches_of, tmp_path):
    repository = tmp_path / "models--org--tiny"
    other, own = (repository / "snapshots" / (digit * 40) for digit in "01")
    tiny.with_tokenizer("llama", other, shift=1)
    tiny.with_tokenizer("llama", other / "sub" if place == "subfolder" else own)
    if place == "subfolder":
        assert is_whole(batches_of(TEXTS, folder=other, subfolder="sub"))
    else:
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(other.name)
        (repository / "refs/v2").write_text(own.name)
        assert is_whole(batches_of(TEXTS, folder="org/tiny", revision="v2", cache_dir=tmp_path, local_files_only=True))


def test_the_tokenizer_is_fetched_with_the_users_token(batches_of, monkeypatch):
    asked, load = [], AutoTokenizer.from_pretrained
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *a, **k: asked.append(k["token"]) or load(*a, **k))
    batches_of(TEXTS, token="mine")
    assert asked == ["mine"]


def test_sound_files(batches_of, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    folder, clips = tiny.edited(tiny.source("whisper"), tmp_path / "model"), tmp_path / "clips"
    extractor = WhisperFeatureExtractor(8, sampling_rate=3200, hop_length=100, chunk_length=1, n_fft=200)
    tiny.save_processor("WhisperProcessor", folder, feature_extractor=extractor)
    clips.mkdir()

    def tones(rate, seconds):
        return sum(np.sin(np.arange(rate * seconds) * 2 * np.pi * pitch / rate) for pitch in range(70, 1400, 90)) / 20

    soundfile.write(clips / "a.wav", np.stack([tones(8000, 1)] * 2, 1), 8000)
    soundfile.write(clips / "b.flac", tones(3200, 2), 3200)
    expected = extractor(tones(3200, 1), sampling_rate=3200, return_tensors="pt").input_features[..., 2:-2]
    cell = {"bytes": (clips / "a.wav").read_bytes(), "path": None}
    table = datasets.Dataset.from_dict({"audio": [cell]}).cast_column("audio", datasets.Audio())
    for data, count in ((clips, 3), (table, 1), ([{"array": tones(8000, 1), "sampling_rate": 8000}], 1)):
        found = batches_of(data, "whisper", folder)
        assert len(found) == count and all(
            tiny.distance(b["input_features"][..., 2:-2], expected) < 0.02 for b in found
        )
    (clips / "metadata.csv").write_text("file_name,transcription\na.wav,w5 w6")
    assert [batch["decoder_input_ids"].tolist() for batch in batches_of(clips, "whisper", folder)] == [[[5, 6]]]
    (clips / "a.wav").write_bytes(b"RIFF, and no more")
    with pytest.raises(ValueError, match=r"a\.wav cannot be read as sound"):
        batches_of(clips, "whisper", folder)
    with pytest.raises(ValueError, match="holds audio files, and LlamaForCausalLM reads text"):
        batches_of(clips / "b.flac")


@pytest.mark.filterwarnings("ignore:Only")
def test_pictures(source, tmp_path):
    from PIL import Image
    from transformers import CLIPImageProcessor

    folder, image = tiny.edited(tiny.source("llava"), tmp_path / "model"), Image.new("RGB", (30, 20), "red")
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }} {% endfor %}{% endfor %}"
    settings = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    pictures = CLIPImageProcessor(size=16, crop_size=16)
    tiny.save_processor("LlavaProcessor", folder, image_processor=pictures, chat_template=template, **settings)
    image.save(tmp_path / "a.png")
    image.save(content := io.BytesIO(), "png")
    chat = turns(("<image>\nw5", "w6"), "from", "value", ("human", "gpt"))
    (tmp_path / "a.json").write_text(json.dumps([{"image": "a.png", "conversations": chat}]))
    table = datasets.Dataset.from_dict({"image": [{"bytes": content.getvalue(), "path": None}], "caption": ["w5 w6"]})
    ids = torch.tensor([[tiny.IMAGE_TOKEN] * 4 + [5, 6]])
    batch = {"input_ids": ids, "pixel_values": pictures(image, return_tensors="pt").pixel_values}
    forms = [
        batch,
        tmp_path / "a.json",
        table.cast_column("image", datasets.Image()),
        {"image": image, "text": "w5 w6"},
    ]
    models = [tiny.load(HqqExtConfig(calibration_data=data), "llava", folder).state_dict() for data in forms]
    assert all(tiny.same_tensors(model, models[0]) for model in models[1:])
    # A model that does not see takes the words.
    assert "Calibrated on 2 tokens." in summary(tiny.load(HqqExtConfig(calibration_data=forms[3]), folder=source)).notes


def test_a_model_with_no_forward_of_its_own_names_its_parts(tmp_path):
    class Whole(BertModel.__base__):
        def __init__(self, config):
            super().__init__(config)
            self.thinker = BertModel(config)
            self.post_init()

    Whole(BertConfig(**tiny.MHA)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no forward pass of its own.* one of its parts \(BertModel\)"):
        Whole.from_pretrained(tmp_path, quantization_config=AwqExtConfig(group_size=32, calibration_data=IDS))


def test_whispers_own_transcript_keeps_the_token_that_starts_its_decoder():
    model = tiny.load(None, "whisper")
    batch = prepare_batch(model, {"input_features": tiny.inputs(model)["input_features"]})
    assert batch["decoder_input_ids"][:, 0].tolist() == [model.config.decoder_start_token_id] * 2
