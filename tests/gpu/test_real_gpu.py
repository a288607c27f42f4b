"""What only hardware can show: races between programs, streams, CUDA graphs, and compiled generation."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_quant_kernels as kernels
import tiny
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.nn import Slot, make_packed
from hf_quant_kernels import Scheme
from hf_quant_kernels.faults import difference
from hf_quant_kernels.selfcheck import random_weight

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU"),
    pytest.mark.filterwarnings("error:.*Using .* instead"),
]
SCHEMES = [Scheme(4, 64), Scheme(8, None, 1, "none", "int", "dynamic")]


def layer_of(scheme, shape=(4096, 4096)):
    dense = torch.nn.Linear(*shape[::-1], bias=False, device="meta")
    return make_packed(Slot(dense), random_weight(shape, scheme, torch.half, device="cuda"), torch.half, "triton")


def rows(count, width=4096):
    return torch.randn(count, width, dtype=torch.half, device="cuda")


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("count", [1, 16, 64])
def test_threads_on_their_own_streams_share_a_layer_and_repeat_exactly(scheme, count):
    layer, inputs = layer_of(scheme), [rows(count) for _ in range(4)]
    with torch.no_grad():
        expected = [layer(x) for x in inputs]
    assert difference(expected[0], kernels.linear(inputs[0], layer.packed, backend="reference")) < 0.05
    torch.cuda.synchronize()

    def repeats(number):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            return bool((torch.stack([layer(inputs[number]) for _ in range(300)]) == expected[number]).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeats, range(4)))


@torch.no_grad()
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_two_graphs_of_one_layer_replay_at_once(scheme):
    layer, graphs = layer_of(scheme), []
    for x in (rows(1), rows(1)):
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = torch.stack([layer(x) for _ in range(20)])
        graphs.append((graph, torch.cuda.Stream(), x, outputs))
    for _ in range(20):
        expected = [layer(x.normal_()) for _, _, x, _ in graphs]
        torch.cuda.synchronize()
        for graph, stream, _, _ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all((outputs == wanted).all() for (*_, outputs), wanted in zip(graphs, expected, strict=True))


@torch.no_grad()
def test_a_check_that_is_due_does_not_end_a_capture():
    layer, x = layer_of(SCHEMES[0], (336, 4096)), rows(1)
    layer(x)  # loads the binary
    importlib.import_module("hf_quant_kernels.triton.matmul").forget()
    layer.backend = "triton"  # unbinds it
    with (
        pytest.warns(RuntimeWarning, match="inside a CUDA graph capture"),
        torch.cuda.graph(graph := torch.cuda.CUDAGraph()),
    ):
        out = layer(x)
    graph.replay()
    assert torch.equal(out, layer(x))


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_forward_pass_never_waits_for_the_device(family):
    model = tiny.load(HqqExtConfig(), family, device_map="cuda")
    for x in (torch.randn(1, 1, 64, device="cuda"), torch.randn(1, 40, 64, device="cuda")):
        model.model.layers[0].mlp(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert model.model.layers[0].mlp(x).shape == x.shape
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generation_compiled_into_cuda_graphs(family):
    model, prompt = tiny.load(HqqExtConfig(), family, device_map="cuda"), tiny.token_ids(1, 8).cuda()
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    eager, compiled = (model.generate(prompt, cache_implementation=kind, **options) for kind in ("dynamic", "static"))
    assert hasattr(model, "_compiled_call")
    assert tiny.distance(torch.cat(compiled.logits), torch.cat(eager.logits)) < 1e-3
