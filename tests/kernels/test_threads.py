"""The C kernels on more threads than this machine has cores."""

import sys

import psutil
import pytest
import torch

from decoding import decode, sharp
from hf_quant_ext.tools.doctor import _describe
from hf_quant_kernels.cpu import native


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 3, 32])
def test_the_kernels_use_as_many_threads_as_torch_and_doctor_says_so(count, set_threads):
    set_threads(count)
    assert _describe(torch.device("cpu"))["threads"] == count


def test_doctor_counts_the_threads_that_really_run(set_threads):
    set_threads(3)
    native.extension.use_threads(0)
    try:
        assert _describe(torch.device("cpu"))["threads"] == 1
    finally:
        native.extension.use_threads(native._parallel_for())


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP ends the threads that a smaller team leaves out")
@pytest.mark.usefixtures("no_gradients")
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_32_threads_give_the_same_logits_and_none_is_started_twice(family, set_threads):
    model, process = sharp(family=family, hidden_size=256, intermediate_size=1024), psutil.Process()
    set_threads(1)
    expected = decode(model, rows=3)
    set_threads(32)
    torch.ones(1 << 22).exp()
    running = {thread.id for thread in process.threads()}
    assert torch.equal(decode(model, rows=3), expected)
    torch.ones(1 << 22).exp()
    assert {thread.id for thread in process.threads()} <= running
