"""Plain torch: the definition that every other kernel is checked against. It runs on any device."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from . import trellis
from .numbers import NUMBER_FORMATS
from .packing import unpack
from .scales import round_activations, spread
from .scheme import Scheme
from .transforms import restore_columns, rotate, transform_inputs
from .weight import QuantizedWeight

# Rows are expanded in slabs of this many weights, so a large head never exists whole in float32.
_SLAB = 1 << 22
# On an accelerator each torch call costs more, and no cache is to be gained.
_LARGE_SLAB = 1 << 25
GPTQ_BLOCK = 64  # the most columns in one sweep


def dequantize_rows(weight: QuantizedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows `rows` (a vector of indices) of a matrix."""
    if weight.scheme.is_trellis:  # a row is known only together with the others of its tiles
        step = max(1, _SLAB // (trellis.TILE * weight.in_features))
        return torch.cat([_rows_from_tiles(weight, some).to(dtype) for some in rows.split(step)])
    return restore_columns(_stored_rows(weight, rows), weight).to(dtype)


def _rows_from_tiles(weight: QuantizedWeight, rows: Tensor) -> Tensor:
    within = rows % trellis.TILE
    neighbours = (rows - within)[:, None] + torch.arange(trellis.TILE, device=rows.device)
    places = torch.arange(len(rows), device=rows.device) * trellis.TILE + within
    return restore_columns(_stored_rows(weight, neighbours.flatten())[places], weight)


def _stored_rows(weight: QuantizedWeight, rows: Tensor) -> Tensor:
    """In float32, as they meet the transformed inputs. The rows come in whole `row_unit`s."""
    scheme = weight.scheme
    if scheme.is_trellis:
        return _trellis_rows(weight.rows(rows))
    values = scheme.number_format.decode(unpack(weight.codes.index_select(0, rows), scheme.bits, weight.in_features))
    if not scheme.is_integer:
        return values * spread(weight.group_scales(rows), scheme.group_size, weight.in_features)
    group_rows = rows % weight.scales.shape[0]
    if weight.zeros is None:
        zeros: Tensor | int = scheme.fixed_zero
    elif scheme.zero_point == "float":
        zeros = weight.zeros[group_rows].float().unsqueeze(-1)
    else:
        zeros = _integer_zeros(weight.zeros, group_rows, scheme.bits).float().unsqueeze(-1)
    scales = weight.scales[group_rows].float().unsqueeze(-1)
    # Subtracting first keeps a code equal to its zero at exactly 0, however large the scale.
    return ((values.unflatten(-1, (weight.scales.shape[1], -1)) - zeros) * scales).flatten(-2)


def _trellis_rows(weight: QuantizedWeight) -> Tensor:
    assert weight.tile_scales is not None
    tiles = trellis.decode(trellis.tiles_of(weight.codes, weight.scheme.bits), weight.scheme.bits)
    tiles = rotate(tiles.mT, trellis.TILE).mul_(weight.tile_scales.float()[..., None, None])
    return tiles.permute(0, 3, 1, 2).reshape(weight.shape) * weight.scales.float()


def _integer_zeros(words: Tensor, rows: Tensor, bits: int) -> Tensor:
    start = rows * bits
    stream = words[start // 32].long() & 0xFFFFFFFF
    if 32 % bits:
        stream = stream | (words[(start + bits - 1) // 32].long() << 32)
    return (stream >> (start % 32).unsqueeze(-1)) & ((1 << bits) - 1)


def _slabs(weight: QuantizedWeight) -> Iterator[Tensor]:
    """Of the stored matrix."""
    rows, unit = torch.arange(weight.codes.shape[0], device=weight.codes.device), weight.scheme.row_unit
    for part in rows.split(max(1, (_SLAB if rows.is_cpu else _LARGE_SLAB) // weight.in_features // unit) * unit):
        yield _stored_rows(weight, part)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype | None = None) -> Tensor:
    """The dense weight, by default in the dtype of its scales."""
    if weight.codes.dim() == 3:
        return torch.stack([dequantize(weight.expert(number), dtype) for number in range(weight.codes.shape[0])])
    return torch.cat([restore_columns(slab, weight).to(dtype or weight.scales.dtype) for slab in _slabs(weight)])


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
        x = transform_inputs(x, weight)
        if weight.scheme.rounds_inputs:
            x = round_activations(x, weight.scheme, weight.input_scale)
        for slab in _slabs(weight):
            own_bias = None if bias is None else bias[done : done + len(slab)].to(x.dtype)
            outputs.append(F.linear(x, slab.to(x.dtype), own_bias))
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
