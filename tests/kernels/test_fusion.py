"""Traced graphs and their fused kernels. The oracle is the function that was traced, on new values."""

import random

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import traced
from hf_quant_kernels.faults import NotRecordable, difference
from hf_quant_kernels.graph.fused_kernel import FusedKernel

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def error_on_new_values(graph, function, tensors):
    for tensor in tensors:
        tensor.copy_(torch.randn(tensor.shape))
    return max(map(difference, graph.run(), function(*tensors)))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.008), (torch.float16, 0.001)]
)
def test_a_blocks_small_operations(dtype, tolerance):
    tensors = traced.block_tensors(2, 96, 600, 24, dtype, DEVICE)
    graph = traced.fused(traced.between_matmuls, *tensors)
    assert [type(node.op) for node in graph.nodes] == [FusedKernel] * 2  # the sum is wanted by itself too
    assert error_on_new_values(graph, traced.between_matmuls, tensors) < tolerance


def added_in_place(x, y):
    x = x * 2
    before = x + 1
    x += y
    return x * before


def part_written(x, y):
    x = x.clone()
    x[..., 2:5] = y[..., :3]
    return x


# Each takes two tensors [2, 3, 12], and gives one.
STEPS = [
    lambda x, y: x * y + 0.5,
    lambda x, y: (1 - x) / (y.sigmoid() + 1),
    lambda x, y: F.gelu(x) - F.gelu(y, approximate="tanh"),
    lambda x, y: x.clamp(-0.5, 0.7).exp() + y.relu().tanh(),
    lambda x, y: F.layer_norm(x, (12,), y[0, 0], y[1, 1]),
    lambda x, y: x - y.mean(1, keepdim=True) + y.sum(0),
    lambda x, y: x * y[..., 3:4],
    lambda x, y: torch.cat([x[..., 7:], y[..., :4], x[..., 1:4]], -1),
    lambda x, y: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda x, y: torch.stack([-x[..., 1::2], y[..., ::2]], -1).flatten(-2),
    lambda x, y: (x.reshape(2, 9, 4) - y.reshape(2, 9, 4).mean(-1, keepdim=True)).reshape(2, 3, 12),
    lambda x, y: (x.transpose(0, 1) * 3).reshape(2, 3, 12) + y,
    lambda x, y: (x.transpose(1, 2) + 1).transpose(1, 2) * y,
    lambda x, y: x.softmax(-1) + y,
    lambda x, y: x + torch.arange(12, device=x.device) * 0.25 + y * torch.tensor(0.5),
    added_in_place,
    part_written,
]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    draw = random.Random(seed)
    plan = [(draw.choice(STEPS), at + 1, draw.randrange(at + 2)) for at in range(4)]
    plan[0] = STEPS[seed % len(STEPS)], 0, 1
    wanted = [-1, draw.randrange(2, 6)]

    def function(*values):
        values = list(values)
        for step, first, second in plan:
            values.append(step(values[first], values[second]))
        return [values[at] for at in wanted]

    tensors = [torch.randn(2, 3, 12).to(DEVICE) for _ in range(2)]
    assert error_on_new_values(traced.fused(function, *tensors), function, tensors) < 1e-4


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: [x * x.max().item()], "reads a tensor's values"),
        (lambda x: [x[x > 0]], "reads a tensor's values"),
        (lambda x: [x.add_(1)], "changes its inputs"),
        (lambda x: [x + torch.rand_like(x)], "draws random numbers"),
    ],
)
def test_what_no_graph_can_repeat_is_refused_before_it_runs(function, reason):
    x = torch.ones(4, device=DEVICE)
    with pytest.raises(NotRecordable, match=reason):
        traced.trace(function, x)
    assert x.tolist() == [1] * 4
