"""Memory follows the samples that are used, and every file of a folder has its share of them."""

import gzip
import json
import sys

import pytest

import tiny
from hf_quant_ext import HqqExtConfig

READ_UNDER_A_CAP = """
import resource, sys, psutil, tiny
from pathlib import Path
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.data.preprocessing import Preprocessing
from hf_quant_ext.data.samples import count_tokens, from_records

folder = Path(sys.argv[1])
preprocessing = Preprocessing(tiny.load(folder=tiny.reading_bytes("llama", folder / "model")), {})
preprocessing.tokenizer("warm")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 1_000_000_000, -1))
for name, (start, row, end, size) in eval(sys.argv[2]).items():
    (path := folder / name).write_text(start + row * (size // len(row)) + end)
    batches, has_more = from_records(preprocessing, HqqExtConfig(calibration_data=path).calibration_data, None, 0)
    assert has_more and sum(map(count_tokens, batches)) > 10_000, name
    path.unlink()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS")
def test_files_at_the_limit_of_size_are_read_in_a_gigabyte(tmp_path):
    files = {
        "lines.jsonl": ("", '{"text": "a b"}\n', "", 99_000_000),
        "array.json": ("[", '{"text": "a b"},', '"end"]', 99_000_000),
        "table.csv": ("id,text\n", "1,a b\n", "", 99_000_000),
        "short.txt": ("", "ab\n", "", 60_000_000),
        "chat.json": ('[{"role": "user", "content": "', "some words ", '"}]', 20_000_000),
    }
    tiny.python(READ_UNDER_A_CAP, tmp_path, files, cwd=tiny.DATA.parent)


@pytest.mark.parametrize("as_list", [False, True])
def test_every_file_has_its_share(as_list, tmp_path):
    for name, rows in (("a", 12_000), ("b", 12_000), ("c", 10)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps(f"{name} {row}") for row in range(rows)))
    data = HqqExtConfig(calibration_data=sorted(tmp_path.iterdir()) if as_list else tmp_path).calibration_data
    assert [sum(item[0] == name for item in data.items) for name in "abc"] == [4995, 4995, 10] and data.truncated


def test_prose_is_used_whatever_its_field_is_called():
    record = {"question": "Why?", "reasoning_path": "First add the two numbers.", "gold_label": "It is not true here"}
    record |= {"file_path": "/my data/a b.txt", "created_date": "Mon 5 Jan 2026", "author": "The one and only"}
    assert HqqExtConfig(calibration_data=[record]).calibration_data.items == [
        "Why?\nFirst add the two numbers.\nIt is not true here"
    ]


REFUSE_UNDER_A_CAP = """
import resource, sys, psutil, pytest
from hf_quant_ext import HqqExtConfig

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 500_000_000, -1))
for path in sys.argv[1:]:
    with pytest.raises(ValueError, match=r"100\\.0 MB"):
        HqqExtConfig(calibration_data=path)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS")
def test_larger_files_are_refused_without_being_read_whole(tmp_path):
    for name in ("huge.txt", "huge.jsonl", "huge.csv"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(3_000_000_000)
    (tmp_path / "swollen.txt.gz").write_bytes(300 * gzip.compress(b"words " * 2_000_000))
    tiny.python(REFUSE_UNDER_A_CAP, *tmp_path.iterdir())
