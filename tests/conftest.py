import importlib.util
import io
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch

import schedule

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    if importlib.util.find_spec("triton"):
        importlib.import_module("interpreter").install()
else:
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers needs a network to load onto a GPU
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_itemcollected(item):
    file = item.path.relative_to(Path(__file__).parent).as_posix()
    for mark in schedule.marks_of(file, item.originalname, item.callspec.id if hasattr(item, "callspec") else ""):
        item.add_marker(mark)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def run(capsys, monkeypatch):
    """Calls the command in this process, and checks its exit status."""
    from hf_quant_ext.cli import main

    def command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["hf-quant-ext", *map(str, arguments)])
        capsys.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as end:
            warnings.simplefilter("default", UserWarning)
            main()
        printed = capsys.readouterr()
        assert (end.value.code or 0) == status, printed.err
        return printed

    return command


@pytest.fixture
def hub(monkeypatch):
    """Its `folder` is what it serves, and `sent` counts the bytes."""

    class Hub:
        folder, sent = None, 0

        def ls(self, name):
            return [
                {"name": f"{name}/{p.name}", "size": p.stat().st_size, "type": "file"} for p in Hub.folder.iterdir()
            ]

        def open(self, path, cache_type):
            return Counted((Hub.folder / path.split("/")[-1]).read_bytes())

    class Counted(io.BytesIO):
        def read(self, count):
            Hub.sent += count
            return super().read(count)

    monkeypatch.setattr("hf_quant_ext.checkpoints.hub.HfFileSystem", Hub)
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    return Hub
