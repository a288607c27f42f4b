"""The attention of a decoding step. The oracle is torch's own, in float64."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from hf_quant_kernels.faults import KernelFault, difference
from hf_quant_kernels.kv_buffer import Heads, KVBuffer
from hf_quant_kernels.triton import attention
from hf_quant_kernels.triton.attention import AttentionCase, AttentionState, attend

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("heads", "group", "sizes", "length", "window", "dtype", "tolerance"),
    [
        (1, 3, (24, 40), 400, None, torch.float32, 1e-5),
        (2, 1, (64, 64), 129, None, torch.bfloat16, 0.01),
        (1, 20, (16, 16), 300, 200, torch.float16, 0.002),
        (2, 2, (16, 16), 1, None, torch.float32, 1e-5),
    ],
)
def test_it_attends_and_appends(heads, group, sizes, length, window, dtype, tolerance):
    """The first sequence's padding hides whole parts of the past. The buffer has dropped what the window hides."""
    q = (torch.randn(2, heads * group, 1, sizes[0]) * 2).to(DEVICE, dtype)
    keys, values = (torch.randn(2, heads, length + 1, size).to(DEVICE, dtype) for size in sizes)
    positions = torch.arange(length + 1, device=DEVICE)
    mask = torch.stack([positions >= 3 * length // 4, positions >= 0])
    past = KVBuffer(Heads.of(keys, values), keys[:, :, :-1], values[:, :, :-1])
    past.keep_last(window - 1 if window else length)
    new = [q, keys[:, :, -1:], values[:, :, -1:]]
    strides = tuple(stride for tensor in new for stride in tensor.stride()[:2])
    case = AttentionCase(heads, group, *sizes, dtype, strides, 0.3, 0.0, None, True)
    state, given = AttentionState(2, DEVICE), mask.long()
    state.set(length, given, [past, past], [2, window])
    found = attend(*new, None, state.words, 1, case)
    shown = (mask & (positions > length - (window or length + 1)))[:, None, None]
    expected = F.scaled_dot_product_attention(
        q.double(), keys.double(), values.double(), shown, scale=0.3, enable_gqa=True
    )
    assert difference(found, expected.transpose(1, 2)) < tolerance
    assert all(map(torch.equal, past.next_slot(), new[1:]))
    assert torch.equal(attend(*new, None, state.words, 1, case), found)


def test_a_float8_cache():
    q, scales = torch.randn(1, 4, 1, 24, device=DEVICE) * 2, (0.005, 0.03)  # the first clips
    floats = [torch.randn(1, 2, 201, 24, device=DEVICE) for _ in scales]
    held = [(x / scale).clamp(-448, 448).to(torch.float8_e4m3fn) for x, scale in zip(floats, scales, strict=True)]
    past = KVBuffer(Heads.of(*floats), *(x.view(torch.uint8)[:, :, :-1] for x in held), scales)
    new = [q, *(x[:, :, -1:] for x in floats)]
    strides = tuple(stride for tensor in new for stride in tensor.stride()[:2])
    state = AttentionState(1, DEVICE)
    state.set(200, None, [past], [None])
    found = attend(
        *new, None, state.words, 0, AttentionCase(2, 2, 24, 24, q.dtype, strides, 0.3, 0.0, None, True, True)
    )
    keys, values = (x.double() * scale for x, scale in zip(held, scales, strict=True))
    expected = F.scaled_dot_product_attention(q.double(), keys, values, scale=0.3, enable_gqa=True)
    assert difference(found, expected.transpose(1, 2)) < 1e-5
    past.length += 1
    assert all(torch.equal(ours, x.view(torch.uint8)) for ours, x in zip(past.tensors(), held, strict=True))


@pytest.mark.parametrize("fault", [{"scale": 0.24}, {"softcap": 0.0}, {"is_padded": False}], ids=str)
def test_the_first_launch_finds_a_wrong_binary(fault, monkeypatch):
    case = AttentionCase(1, 2, 16, 16, torch.float32, (32, 16) * 3, 0.3, 6.0, torch.float32, True)
    build = attention.Attention
    assert attention.fault_of(build(case, DEVICE), case, DEVICE) is None
    monkeypatch.setattr(attention, "Attention", lambda case, device: build(case._replace(**fault), device))
    with pytest.raises(KernelFault, match="differs from the reference"):
        attention.attention_for.__wrapped__(case, DEVICE).get()
