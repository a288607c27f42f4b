"""The command on several ranks. The oracle is one process."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

import exporting
import forking
import tiny
from hf_quant_ext import summary
from hf_quant_ext.utils.ranks import Ranks

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="forks"), pytest.mark.xdist_group("ranks")]

# The family, the ranks and the flags; and how far the ranks' output may be from one process's, over its own error.
# Sums in another order flip some codes. Where ranks draw other random numbers, only the error's size is compared.
CASES = {
    "default": ("llama", 2, "--lm-head-bits 8 --kv-cache-quant-targets k_proj,v_proj", 0.5),
    "experts": ("qwen2_moe", 4, "", 0.5),
    "fast": ("qwen2_moe", 2, "--lm-head-bits 8 --effort fast", 0),
    "few samples": ("llama", 4, "--method awq --group-size 32 --calibration-data builtin --calib-size 2", 0.5),
    "best": ("llama", 2, "--effort best --calib-size 4", None),
    "static": ("llama", 2, "--method w8a8 --activation-scheme static --calibration-data builtin --calib-size 8", None),
    "fp4": ("qwen2_moe", 3, "--method nvfp4 --quantize-activations --calib-size 8", 0.7),
    "trellis": ("llama", 2, "--method trellis --calib-size 8", None),
    "a size": ("llama", 2, "--max-size 200kB", None),
}


@pytest.fixture(scope="module")
def launch():
    launcher = forking.Launcher()
    yield launcher
    launcher.close()


def succeeds(launched):
    statuses, said = launched
    assert not any(statuses), said
    return said


def compare(family, found, alone, most):
    plain, found, alone = (tiny.load(None, family, folder) for folder in (None, found, alone))
    assert tiny.error(found, plain) == pytest.approx(tiny.error(alone, plain), rel=0.25)
    assert most is None or tiny.error(found, alone) <= most * tiny.error(alone, plain)
    return found, alone


@pytest.mark.parametrize("case", CASES)
def test_ranks_give_what_one_process_does(case, launch, run, tmp_path):
    family, count, flags, most = CASES[case]
    said = succeeds(launch(count, "quantize", tiny.source(family), tmp_path / "ranks", *flags.split()))
    assert ["Wrote" in text for text in said] == [True] + [False] * (count - 1)
    run("quantize", tiny.source(family), tmp_path / "alone", *flags.split())
    found, alone = compare(family, tmp_path / "ranks", tmp_path / "alone", most)
    assert summary(found).notes == summary(alone).notes
    for key, scale in alone.state_dict().items():
        if key.endswith(("k_scale", "v_scale", "input_scale")):
            torch.testing.assert_close(found.state_dict()[key], scale, rtol=0.1, atol=0)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_ranks_fill_a_template(effort, launch, tmp_path):
    like = exporting.rearranged_template(source := exporting.source(), tmp_path)
    flags = ["--like", like, "--gguf-type", "q5_k", "--effort", effort]
    succeeds(launch(2, "quantize", source, tmp_path / "out.gguf", *flags))
    assert exporting.largest_error(tmp_path / "out.gguf", like) < 0.1


@pytest.mark.parametrize(("victim", "resuming"), [(0, 2), (1, 1), (2, 4), (3, 3)])
def test_a_killed_rank_ends_the_job_and_other_ranks_resume_it(victim, resuming, launch, run, tmp_path):
    command = "quantize", tiny.source(), tmp_path / "out"
    statuses, said = launch(4, *command, victim=victim)
    assert statuses == [-signal.SIGKILL if rank == victim else 1 for rank in range(4)], said
    assert sum("The same command resumes" in text for text in said) == 3 and not (tmp_path / "out").exists()
    assert [text.count("solving a block") for text in succeeds(launch(resuming, *command))] == [1] * resuming
    run("quantize", tiny.source(), tmp_path / "alone")
    compare("llama", tmp_path / "out", tmp_path / "alone", 0.5)


def test_a_resumed_run_keeps_the_widths_of_its_finished_layers(launch, tmp_path):
    command = "quantize", tiny.source(), tmp_path / "out", "--target-bits", 3.5, "--calib-size", 4
    assert all(launch(2, *command, victim=1)[0])
    succeeds(launch(1, *command))
    assert tiny.share_lost(tiny.load(folder=tmp_path / "out"), tiny.load()) < 0.5


def test_an_adapter_is_merged_once_and_calibrated_by_all(launch, tmp_path):
    tuned = get_peft_model(tiny.load(), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    said = succeeds(launch(2, "quantize", tmp_path / "adapter", tmp_path / "out", "--nbits", 8))
    assert [text.count("solving a block") for text in said] == [2, 2]
    assert tiny.error(tiny.load(folder=tmp_path / "out"), tuned) < 0.1 * tiny.error(tiny.load(), tuned)


@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={}",
        "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_ip=127.0.0.1 --main_process_port={}",
    ],
    ids=["torchrun", "accelerate"],
)
def test_each_launcher(launcher, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        words = launcher.format(free.getsockname()[1]).split()
    command = [sys.executable, "-m", *words, "-m", "hf_quant_ext", "quantize", tiny.source(), tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert result.returncode == 0 and result.stdout.count("Wrote") == 1, result.stderr[-3000:]
    section = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["hf_quant_ext"]
    assert section["calibration"]["tokens"] == 2048


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_shares_cover_everything_once_and_evenly(count):
    ranks = [type("Rank", (Ranks,), {"rank": rank, "count": count})() for rank in range(count)]
    for size, unit in ((0, 1), (5, 1), (200, 64), (1024, 128)):
        runs = [range(size)[rank.share(size, unit)] for rank in ranks]
        assert [at for run in runs for at in run] == list(range(size))
        assert all(run.start % unit == 0 for run in runs if run) and max(map(len, runs)) < size / count + unit
    dealt = [rank.deal([128, 1024, 512, 384, 130, 700], int) for rank in ranks]
    assert sorted(item for own in dealt for item in own) == [128, 130, 384, 512, 700, 1024]
    assert max(map(sum, dealt)) <= max(1024, 1.1 * 2878 / count)
