"""CUDA graphs on other devices and streams than the first."""

import pytest
import torch

import tiny
from graphs import CLOSE, error, filled_cache, note, pair, step_error, steps
from hf_quant_ext import HqqExtConfig

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*decodes more slowly")]
PARTS = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]


def test_a_model_on_the_second_gpu(gpus, counts):
    with gpus(2):
        model, oracle = pair(num_hidden_layers=1)
        assert step_error(model.to("cuda:1"), oracle) < CLOSE and counts.replays == 2


@pytest.mark.parametrize("place", [1, "cpu"])
def test_a_model_that_is_split_or_offloaded_runs_eagerly(place, gpus, counts):
    oracle = tiny.load(HqqExtConfig(effort="fast", backend="reference"))
    with gpus(2 if place == 1 else 1):
        model = tiny.load(HqqExtConfig(effort="fast"), device_map=dict.fromkeys(PARTS, 0) | {"model.layers.1": place})
        assert error(model, oracle, 2) < 0.01  # a GPU may round a weight the other way
        assert counts.captures == 0 and "accelerate moves its tensors" in note(model)


def test_a_step_on_another_stream_waits_for_the_last(simulated, counts):
    with simulated():
        model, oracle = pair(num_hidden_layers=1)
        steps(model, filled_cache(oracle, "cuda"), 1)
        first, other = torch.cuda.current_stream(), torch.cuda.Stream()
        with torch.cuda.stream(other):
            assert step_error(model, oracle) < CLOSE
        assert other.waited_for == [first] and counts.replays == 3
