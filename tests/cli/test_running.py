"""`run` and `serve`, with the real programs, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import hf_quant_ext
import tiny
from hf_quant_ext import HqqExtConfig

COMMAND = [sys.executable, "-m", "hf_quant_ext"]
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}
# It reports from a process of its own, as servers and launchers do their work.
PROGRAM = """
import multiprocessing, os, sys

def report():
    print("hf_quant_ext" in sys.modules, os.environ["HF_QUANT_EXT_ENABLE"], os.environ["SITE"], sys.argv[1:])

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    sys.exit(7)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """In a format that stock transformers cannot open, so an answer shows that our code gave it."""
    folder = tmp_path_factory.mktemp("served")
    tiny.load(HqqExtConfig(zero_point="float", effort="fast")).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tool", [["tool.py"], ["tool"], ["python", "tool.py"]], ids=["script", "module", "command"])
def test_run_reaches_child_processes_and_passes_on_flags_and_status(tool, tmp_path):
    (tmp_path / "tool.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['SITE'] = str(os.getpid() > 0)")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    done = subprocess.run([*COMMAND, "run", *tool, "--help", "a b"], capture_output=True, text=True, **options)
    assert (done.returncode, done.stdout) == (7, "True 1 True ['--help', 'a b']\n"), done.stderr


def test_two_installs_of_ours_do_not_call_each_other(tmp_path):
    ours = Path(hf_quant_ext.__file__).parent / "cli/startup"
    paths = os.pathsep.join(map(str, [ours, shutil.copytree(ours, tmp_path / "other")]))
    done = subprocess.run([sys.executable, "-c", ""], env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert not done.stderr


def test_mistakes_are_named_before_anything_starts(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "not a script, an installed command or a module" in run("run", "no_such_tool", status=1).err
    assert "not a folder with a tokenizer" in run("serve", tmp_path, status=1).err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install uvicorn" in run("serve", tmp_path, status=1).err


@contextlib.contextmanager
def serving(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with log.open("w") as file:
        command = [*COMMAND, "serve", folder, "--port", str(port), "--device", "cpu"]
        server = subprocess.Popen(command, stdout=file, stderr=file, env=OFFLINE)
    try:
        deadline = time.monotonic() + 240
        while f"http://127.0.0.1:{port}" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.terminate()
        server.wait(60)


def test_eight_clients_at_once_get_what_generate_gives_and_requests_have_limits(saved, tmp_path):
    from openai import APIStatusError, OpenAI

    model, tokenizer = tiny.load(folder=saved), AutoTokenizer.from_pretrained(saved)
    chats = [[{"role": "user", "content": f"w{20 + n} w{90 + n}"}] for n in range(8)]
    expected = []
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        answer = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(answer, skip_special_tokens=True).split())
    with serving(saved, tmp_path / "log") as url, OpenAI(base_url=url, api_key="none") as client:

        def ask(chat):
            settings = {"max_tokens": 6, "temperature": 0, "stream": True}
            chunks = client.chat.completions.create(model=str(saved), messages=chat, **settings)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices).split()

        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(ask, chats)) == expected
        for status, limit, request in [
            (400, "16384 tokens", {"max_tokens": 10**9}),
            (400, "16384 tokens", {"extra_body": {"generation_config": '{"max_new_tokens": 20000}'}}),
            (413, "25000000 bytes", {"messages": [{"role": "user", "content": "w5 " * 9_000_000}]}),
        ]:
            with pytest.raises(APIStatusError, match=limit) as refusal:
                client.chat.completions.create(**{"model": str(saved), "messages": chats[0], "timeout": 60} | request)
            assert refusal.value.status_code == status
    assert len({tuple(answer) for answer in expected}) > 1


def test_lm_eval_scores_the_packed_model(saved, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"start": "w20 w21", "end": "w22"}))
    task = {
        "task": "words",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",
        "doc_to_target": " {{end}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tmp_path / "words.yaml").write_text(json.dumps(task))
    flags = ["--model_args", f"pretrained={saved}", "--tasks", "words.yaml", "--device", "cpu", "--output_path", "out"]
    done = subprocess.run(
        [*COMMAND, "run", "lm_eval", *flags], cwd=tmp_path, env=OFFLINE, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]["words"]
    expected = tiny.load(folder=saved)(torch.tensor([[20, 21]])).logits[0, -1].softmax(-1)[22]
    assert found["perplexity,none"] == pytest.approx(1 / expected.item(), rel=0.01)
