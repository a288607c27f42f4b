"""Calibration files and serving properties, as people save them."""

import gzip
import json

import pytest
import torch

from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, config_from_options
from hf_quant_ext.config import serving
from hf_quant_ext.data import sources

TEXTS = ["Déjà vu, twice.", 'She said "no".']
FILES = {
    "a.jsonl": "\n".join(json.dumps({"Text": text}, ensure_ascii=False) for text in TEXTS),
    "a.JSON": json.dumps({"data": TEXTS}, ensure_ascii=False, indent=1),
    "a.csv": 'id,text\n1,"Déjà vu, twice."\n2,"She said ""no""."',
    "b.csv": 'sep=;\n Text ;id\nDéjà vu, twice.;1\n"She said ""no"".";2',
    "a.txt": "\n".join(TEXTS),
}
PROPERTIES = "# a comment\nengine=Python\noption.quantize=awq\n"
PROPERTIES += "option.awq_zero_point=false\noption.awq_block_size=32\noption.awq_ignore_layers=o_proj, down_proj"
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines and spaces": lambda text: ("\n" + text.replace("\n", "  \n\n") + "\n \n").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", FILES)
def test_calibration_files(name, way, tmp_path):
    (tmp_path / name).write_bytes(SAVED_AS[way](FILES[name]))
    assert HqqExtConfig(calibration_data=str(tmp_path / name)).calibration_data.items == (
        [FILES[name]] if name == "a.txt" else TEXTS
    )


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.csv", b"", "is empty"),
        ("a.txt", "Déjà".encode("latin-1"), "not UTF-8 or UTF-16 text"),
        ("a.txt", b"abcdefgh\0", "not a text file"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"body": "a"}', "has the fields body"),
        ("a.json", b"[1.5]", "sample 1 of .* is a float"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.csv", b"a,b\n1,2", "has the fields a, b"),
        ("a.csv", b"Once upon a time,1\nThere was a cat,0", "must be a header"),
        ("a.txt.gz", gzip.compress(b"Some text.", mtime=0)[:-6], "truncated or damaged"),
        ("a.parquet", b"PAR1", "not a valid .parquet file"),
        ("a.xlsx", b"PK\3\4\x14\0\xff", "is a .xlsx file, which is not read"),
        ("a.pdf", b"%PDF-1.4", "is a .pdf file, which is not read"),
        ("a.csv", b"text\none, two, three\n", "row 2 has 3 cells"),
        ("a.csv", b"id,text\n1,one,two", "row 2 has 3 cells"),
        ("a.csv", b'id,text\n1,"never closed\n2,b', "not valid CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_calibration_file_names_the_cause(name, content, said, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=said):
        HqqExtConfig(calibration_data=tmp_path / name)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ([], "is empty"),
        (["", " "], "is empty"),
        ("wikitext2", "does not exist"),
        (7, "must be"),
        ([torch.randn(3)], "not token ids"),
    ],
)
def test_other_bad_calibration_data(data, said):
    with pytest.raises(FileNotFoundError if said == "does not exist" else ValueError, match=said):
        AwqExtConfig(calibration_data=data)


def test_datasets_may_be_indexed_or_endless():
    class Rows(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return {"text": TEXTS[index], "label": 1}

    assert sources.checked(Rows()) == (TEXTS, False)
    endless = sources.checked(iter(lambda: "again", None))
    assert endless.truncated and len(endless.items) == sources.RECORD_LIMIT


@pytest.mark.parametrize(
    ("read", "limit"), [(sources.checked, sources.FILE_LIMIT), (config_from_options, serving.FILE_LIMIT)]
)
def test_size_limits(read, limit, tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(ValueError, match="the limit is"):
        read(tmp_path / "big.txt")


def test_the_limit_holds_inside_a_compressed_file_and_across_a_folder(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b" " * 1_000_000) * 2000)
    with pytest.raises(ValueError, match=r"once it is decompressed: the limit is 100.0 MB"):
        sources.checked(tmp_path / "a.txt.gz")
    for name in "bc":
        with (tmp_path / f"{name}.txt").open("wb") as file:
            file.truncate(sources.FILE_LIMIT // 2)
    with pytest.raises(ValueError, match=r"The text in .* and the limit is"):
        sources.checked(tmp_path)


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize(
    "text", [PROPERTIES, PROPERTIES.replace("=", " = ").replace("false", "FALSE").replace("= awq", "= AWQ")]
)
def test_properties_files(text, way, tmp_path):
    (tmp_path / "serving.properties").write_bytes(SAVED_AS[way](text))
    expected = AwqExtConfig(4, 32, False, modules_to_not_convert=["o_proj", "down_proj"])
    assert config_from_options(tmp_path / "serving.properties", {}) == expected


def test_properties_follow_javas_rules(tmp_path):
    lines = [
        "option.quantize: awq",
        "option.awq_block_size 32",
        "option.awq_ignore_layers = o_proj, \\",
        "   down_\\u0070roj",
    ]
    (tmp_path / "serving.properties").write_text("\n".join(lines))
    expected = AwqExtConfig(4, 32, modules_to_not_convert=["o_proj", "down_proj"])
    assert config_from_options(tmp_path / "serving.properties", {}) == expected


@pytest.mark.parametrize(
    ("text", "said"), [('{"option.quantize": "fp8"}', "expected key=value"), ("dir=C:\\users", "is written twice")]
)
def test_a_file_that_java_would_misread_is_refused(text, said, tmp_path):
    (tmp_path / "serving.properties").write_text(text)
    with pytest.raises(ValueError, match=said):
        config_from_options(tmp_path / "serving.properties", {})


def test_an_empty_properties_file_does_not_mean_the_defaults(tmp_path):
    (tmp_path / "serving.properties").write_text("# nothing")
    with pytest.raises(ValueError, match="sets nothing"):
        config_from_options(tmp_path / "serving.properties", {})


def options(**values):
    return config_from_options(environ={f"OPTION_{name.upper()}": value for name, value in values.items()})


def test_djls_names_and_defaults():
    assert options() == options(awq_mm_version="GEMM", awq_weight_bit_width="4") == AwqExtConfig()
    assert options(quantize="fp8") == Fp8ExtConfig("static", "tensor", calib_size=512)
    assert options(quantize="fp8", fp8_scheme="FP8_DYNAMIC") == options(quantize="FP8", fp8_activation_scheme="Dynamic")
    assert not options(quantize="fp8", fp8_scheme="FP8_DYNAMIC").needs_data
    found = options(
        quantize="fp8",
        fp8_kv_cache_quant_targets="k_proj, v_proj",
        fp8_ignore_patterns="re:.*gate$",
        fp8_ignore="a,b",
        calib_size="8",
    )
    assert found == Fp8ExtConfig(
        "static", "tensor", ["k_proj", "v_proj"], ignore_patterns=["re:.*gate$", "a", "b"], calib_size=8
    )
    with pytest.warns(UserWarning, match="option.fp8_ignore: no effect"):
        options(fp8_ignore="a")


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"awq_blok_size": "64"}, "option.awq_blok_size is not an option. Did you mean 'option.awq_block_size'"),
        ({"quantise": "fp8"}, "Did you mean 'option.quantize'"),
        ({"quantize": "gptq"}, "option.quantize is 'gptq'; it must be one of awq, fp8"),
        ({"awq_zero_point": "yes"}, "option.awq_zero_point is 'yes'; it must be one of true, false"),
        ({"awq_block_size": "big"}, "option.awq_block_size is 'big'"),
        ({"awq_block_size": "1"}, "option.awq_block_size must be a whole number of at least 2"),
        ({"awq_weight_bit_width": "8"}, "option.awq_weight_bit_width is '8'; it must be one of 4"),
        ({"quantize": "fp8", "fp8_kv_cache_quant_targets": "k_proj"}, "option.fp8_kv_cache_quant_targets must be"),
        ({"quantize": "fp8", "fp8_scheme": "FP8", "fp8_activation_scheme": "dynamic"}, "option.fp8_scheme has static"),
    ],
)
def test_a_bad_option_names_the_key_and_what_is_allowed(values, said):
    with pytest.raises(ValueError, match=said):
        options(**values)
