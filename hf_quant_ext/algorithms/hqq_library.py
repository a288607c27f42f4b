"""`solver="reference"`: the hqq library's own solver."""

from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.transforms import rotate

from .recipe import Solver
from .solve import check_finite


def quantizer() -> Any:
    try:
        from hqq.core.quantize import Quantizer
    except ImportError as error:
        raise ImportError('solver="reference" needs the hqq library: pip install hqq') from error
    return Quantizer


@torch.no_grad()
def solve(weight: Tensor, scheme: Scheme, dtype: torch.dtype, absmax: float | None) -> QuantizedWeight:
    check_finite(weight)
    codes, meta = quantizer().quantize(
        rotate(weight, scheme.rotation).float().contiguous(),
        nbits=scheme.bits,
        group_size=scheme.group_size,
        axis=scheme.axis,
        round_zero=scheme.bits == 4,  # as the library's own BaseQuantizeConfig sets it
        bitpack=False,
        device=str(weight.device),
    )
    grid = scheme.grid(*weight.shape)
    # Copies, as the library's are inference-mode tensors.
    scales, zeros = (meta[name].reshape(grid).to(dtype, copy=True) for name in ("scale", "zero"))
    return QuantizedWeight.from_codes(codes.view(weight.shape), scales, zeros, scheme)


HQQ_LIBRARY = Solver("HQQ, by the hqq library", solve, is_required=True)
