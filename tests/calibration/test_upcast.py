"""16-bit products, which calibration computes in float32 on a CPU."""

import pytest
import torch
import torch.nn.functional as F

from hf_quant_ext.calibration.capture.upcast import Float32Matmuls


@pytest.mark.oldest
def test_experts_have_torchs_products_and_gradients_without_its_slow_kernel():
    torch.manual_seed(0)
    x, weight, gradient = (torch.randn(shape).bfloat16() for shape in [(24, 32), (4, 16, 32), (24, 16)])
    ends = torch.tensor([5, 5, 16, 24], dtype=torch.int32)  # the second expert has no token

    def run(dtype):
        own_x, own_weight = (t.to(dtype, copy=True).requires_grad_() for t in (x, weight))
        product = F.grouped_mm(own_x, own_weight.mT, offs=ends)
        return product, *torch.autograd.grad(product, (own_x, own_weight), gradient.to(dtype))

    with torch.profiler.profile() as profile, Float32Matmuls():
        found = run(torch.bfloat16)
    torch.testing.assert_close(found, [t.bfloat16() for t in run(torch.float32)])
    assert "aten::_grouped_mm" not in {event.name for event in profile.events()}
