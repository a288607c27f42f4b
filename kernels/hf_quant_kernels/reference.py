"""Plain torch: the definition that every other kernel is checked against. It runs on any device."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .numbers import NUMBER_FORMATS
from .packing import unpack
from .scales import round_activations, spread
from .weight import QuantizedWeight, Scheme

# Rows are expanded in slabs of this many weights, so a large head never exists whole in float32.
_SLAB = 1 << 22
# On an accelerator each torch call costs more, and no cache is to be gained.
_LARGE_SLAB = 1 << 25
GPTQ_BLOCK = 64  # the most columns in one sweep


def dequantize_rows(weight: QuantizedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows `rows` (a vector of indices) of a matrix."""
    scheme = weight.scheme
    if weight.order is not None:
        return dequantize_rows(weight.as_stored(), rows, dtype).index_select(1, weight.order.argsort())
    values = scheme.number_format.decode(unpack(weight.codes.index_select(0, rows), scheme.bits, weight.in_features))
    if not scheme.is_integer:
        return (values * spread(weight.group_scales(rows), scheme.group_size, weight.in_features)).to(dtype)
    group_rows = rows % weight.scales.shape[0]
    if weight.zeros is None:
        zeros: Tensor | int = scheme.fixed_zero
    elif scheme.zero_point == "float":
        zeros = weight.zeros[group_rows].float().unsqueeze(-1)
    else:
        zeros = _integer_zeros(weight.zeros, group_rows, scheme.bits).float().unsqueeze(-1)
    scales = weight.scales[group_rows].float().unsqueeze(-1)
    # Subtracting first keeps a code equal to its zero at exactly 0, however large the scale.
    return ((values.unflatten(-1, (weight.scales.shape[1], -1)) - zeros) * scales).flatten(-2).to(dtype)


def _integer_zeros(words: Tensor, rows: Tensor, bits: int) -> Tensor:
    start = rows * bits
    stream = words[start // 32].long() & 0xFFFFFFFF
    if 32 % bits:
        stream = stream | (words[(start + bits - 1) // 32].long() << 32)
    return (stream >> (start % 32).unsqueeze(-1)) & ((1 << bits) - 1)


def _slabs(weight: QuantizedWeight, dtype: torch.dtype) -> Iterator[Tensor]:
    rows = torch.arange(weight.codes.shape[0], device=weight.codes.device)
    for part in rows.split(max(1, (_SLAB if rows.is_cpu else _LARGE_SLAB) // weight.in_features)):
        yield dequantize_rows(weight, part, dtype)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype | None = None) -> Tensor:
    """The dense weight, by default in the dtype of its scales."""
    if weight.codes.dim() == 3:
        return torch.stack([dequantize(weight.expert(number), dtype) for number in range(weight.codes.shape[0])])
    return torch.cat(list(_slabs(weight, dtype or weight.scales.dtype)))


def gptq_sweep(targets: Tensor, weights: Tensor, ldl: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> None:
    """GPTQ's inner loop, as gptq.py describes it. `targets` become the codes' values, and `weights` their errors.

    Column j aims at its target plus ldl[:, j, i] of the error of each column i < j.
    """
    columns = zip(*(tensor.split(1, 1) for tensor in (targets, weights, ldl, scales, zeros)), strict=True)
    for j, (target, weight, taken, scale, zero) in enumerate(columns):
        target.baddbmm_(taken[..., :j], weights[:, :j])
        target.copy_(scheme.number_format.nearest(torch.addcdiv(zero, target, scale, out=target), scheme.bits))
        weight.addcmul_(zero - target, scale)


class ReferenceKernel:
    name = "reference"
    numbers = NUMBER_FORMATS.keys()
    checks_at_launch = False

    def serves(self, device: torch.device) -> bool:
        return True

    def refusal(self, scheme: Scheme, in_features: int, dtype: torch.dtype, device: torch.device) -> str | None:
        if scheme.number not in self.numbers:
            return f"{scheme.number!r} is not a number format"
        if device.type == "mps" and scheme.number_format.dtype == torch.float8_e4m3fn:
            return 'Apple\'s GPU (mps) has no float8 type. Run FP8 models on the CPU, with device="cpu"'
        return None

    def linear(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        outputs, done, dtype = [], 0, x.dtype
        if weight.scheme.rounds_inputs:
            x = round_activations(x, weight.scheme, weight.input_scale)
        for slab in _slabs(weight, x.dtype):
            outputs.append(F.linear(x, slab, None if bias is None else bias[done : done + len(slab)].to(x.dtype)))
            done += len(slab)
        return torch.cat(outputs, -1).to(dtype)

    def experts(self, x: Tensor, weight: QuantizedWeight, ids: Tensor, order: Tensor | None = None) -> Tensor:
        out = x.new_zeros(*ids.shape, weight.codes.shape[1])
        for number in ids.unique().tolist():
            if 0 <= number < weight.codes.shape[0]:
                tokens, slots = torch.where(ids == number)
                out[tokens, slots] = self.linear(x[tokens], weight.expert(number), None)
        return out

    def expand(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        return dequantize(weight, dtype)

    def bind(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> None:
        return None


REFERENCE = ReferenceKernel()
