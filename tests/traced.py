"""Traces and fuses a function of tensors."""

import torch
import torch.nn.functional as F

from hf_quant_kernels.graph.fused_kernel import FusedKernel
from hf_quant_kernels.graph.fusion import fuse
from hf_quant_kernels.graph.tracer import Tracer


@torch.no_grad()
def trace(function, *tensors):
    with Tracer(tensors[0].device) as tracer:
        outputs = function(*tensors)
    return tracer.finish(outputs)


def fused(function, *tensors):
    return fuse(trace(function, *tensors), FusedKernel.node)


def between_matmuls(residual, x, gain, gate, up, q, k, cos, sin):
    """All of a Llama block but its matmuls and its attention."""

    def rotated(flat):
        heads = flat.view(len(flat), 1, -1, cos.shape[-1]).transpose(1, 2)
        first, second = heads.chunk(2, -1)
        return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    total = residual + x
    wide = total.float()
    normed = gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)
    return [total, normed, F.silu(gate) * up, rotated(q), rotated(k)]


def every_formula(x, y):
    """The compiler refuses some code that the interpreter runs."""
    mixed = F.layer_norm(x, x.shape[-1:]) - y.sum(1, keepdim=True) * x[..., :1]
    return [F.gelu(mixed).clamp(-7, 7).tanh() / (1 - y).exp().sqrt() + torch.cat([x[..., 1:], y[..., :1]], -1)]


def block_tensors(rows, hidden, inner, head, dtype, device="cpu"):
    widths = [hidden, hidden, None, inner, inner, hidden, 2 * head, head, head]
    return [torch.randn((rows, 1, width) if width else hidden).to(device, dtype) for width in widths]
