"""GGUF's block types: which of them holds a weight, and its bytes there. Blocks run along a row."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight

from ...algorithms import ggml_types
from ...algorithms.ggml_grids import nearest_unit
from ...algorithms.ggml_types import BLOCK, SUPER_BLOCK, GgmlType
from ..base import matrices

_TOLERANCE = 1e-6  # float32's, since a minimum is held as a scale times a zero
_SLAB = 1 << 22  # weights that are encoded at once
_NVFP4_BLOCK = 64


class BlockType(NamedTuple):
    name: str  # in gguf.GGMLQuantizationType
    fits: Callable[[QuantizedWeight], bool]  # its stored matrix
    fields: Callable[[QuantizedWeight], list[Tensor]]  # a block's parts in order, each [N, blocks, ...]

    def holds(self, weight: QuantizedWeight) -> bool:
        """Its codes as they are; a scale or a minimum may round to float16. llama.cpp transforms no inputs."""
        return not weight.scheme.transforms_inputs and self.fits(weight)

    def encode(self, weight: QuantizedWeight, factors: Tensor | None = None) -> Tensor:
        """uint8 [N, bytes] for a matrix, whose rows are multiplied by `factors` [N]."""
        fields = self.fields(weight)
        if factors is not None:
            fields = [(x * factors[:, None, None]).half() if x.is_floating_point() else x for x in fields]
        if not all(part.isfinite().all() for part in fields if part.is_floating_point()):
            raise ValueError("its scales are too large for GGUF's float16")
        return torch.cat([part.contiguous().view(torch.uint8) for part in fields], -1).flatten(1)


def rows_at_once(width: int) -> int:
    return max(1, _SLAB // width)


def _for_blocks(values: Tensor, weight: QuantizedWeight) -> Tensor:
    """One for each group to [N, blocks, 1]."""
    return values.float().repeat_interleave(weight.in_features // BLOCK // values.shape[-1], -1)[..., None]


def _blocks(weight: QuantizedWeight, size: int = BLOCK) -> Tensor:
    return weight.plain_codes().unflatten(-1, (-1, size))


def _side_by_side(fields: Tensor, bits: int, run: int) -> Tensor:
    """Each byte takes the fields at one place of successive runs, lowest bits first."""
    runs = fields.unflatten(-1, (-1, 8 // bits, run))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (runs << shifts).sum(-2, dtype=torch.uint8).flatten(-2)


def _low_nibbles(codes: Tensor, run: int = BLOCK // 2) -> Tensor:
    return _side_by_side(codes & 15, 4, run)


def _code_bytes(codes: Tensor, bits: int) -> list[Tensor]:
    return [*([_side_by_side(codes >> 4, 1, 1)] if bits == 5 else []), _low_nibbles(codes)]


def _has_whole_blocks(weight: QuantizedWeight) -> bool:
    scheme = weight.scheme
    is_plain = scheme.is_integer and scheme.axis == 1
    return is_plain and (scheme.group_size or weight.in_features) % BLOCK == 0


def _symmetric(name: str, bits: int) -> BlockType:
    """A value is d * (code - 2 ** (bits - 1))."""
    middle = 1 << (bits - 1)

    def fits(weight: QuantizedWeight) -> bool:
        if not _has_whole_blocks(weight):
            return False
        zeros = weight.plain_zeros().float()
        is_whole = torch.equal(zeros, zeros.round())
        return is_whole and float(zeros.max()) <= middle and weight.scheme.qmax - float(zeros.min()) < middle

    def fields(weight: QuantizedWeight) -> list[Tensor]:
        steps = _blocks(weight).short() - _for_blocks(weight.plain_zeros(), weight).short()
        codes = [steps.to(torch.int8)] if bits == 8 else _code_bytes((steps + middle).to(torch.uint8), bits)
        return [_for_blocks(weight.scales, weight).half(), *codes]

    return BlockType(name, fits, fields)


def _with_minimum(name: str, bits: int) -> BlockType:
    """A value is d * code + m."""

    def fields(weight: QuantizedWeight) -> list[Tensor]:
        scales = _for_blocks(weight.scales, weight)
        minimums = -scales * _for_blocks(weight.plain_zeros(), weight)
        return [scales.half(), minimums.half(), *_code_bytes(_blocks(weight), bits)]

    return BlockType(name, lambda weight: _has_whole_blocks(weight) and weight.scheme.bits <= bits, fields)


def _in_two_levels(values: Tensor, largest: int, group_size: int) -> tuple[Tensor, Tensor]:
    """Each group's value [N, groups] as a float16 [N, super-blocks, 1] times an integer [N, super-blocks, groups].

    It tries each integer for a super-block's largest value, until the others are whole multiples too.
    """
    values = values.unflatten(-1, (-1, SUPER_BLOCK // group_size))
    units, left = torch.ones_like(values[..., :1]), torch.arange(values.shape[:-1].numel())
    for integer in range(largest, 0, -1):
        wanted = values.flatten(0, -2)[left]
        unit = units.view(-1, 1)[left] = nearest_unit(wanted.abs().amax(1, keepdim=True) / integer)
        found = (wanted / unit).round_().clamp_(-largest, largest) * unit
        if not len(left := left[~found.isclose(wanted, _TOLERANCE, 0).all(1)]):
            break
    return units, (values / units).round_().clamp_(-largest, largest)


def _factors(weight: QuantizedWeight) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For a super-block's scales, and its minimums if it has any: their values, and the two factors nearest to them."""
    scales, size = weight.scales.float(), weight.scheme.group_size or 0
    largest = ggml_types.type_with(weight.scheme, weight.in_features).largest_multiple
    parts = [scales] if weight.zeros is None else [scales, scales * weight.zeros.float()]
    return [(values, *_in_two_levels(values, largest, size)) for values in parts]


def _super_block(kind: GgmlType, fields: Callable[[QuantizedWeight], list[Tensor]]) -> BlockType:
    def fits(weight: QuantizedWeight) -> bool:
        if weight.scheme != kind.scheme or not kind.divides(weight.in_features):
            return False
        return all(
            torch.allclose((unit * integers).flatten(-2), values, _TOLERANCE, 0)
            and (weight.zeros is None or bool(integers.min() >= 0))
            for values, unit, integers in _factors(weight)
        )

    return BlockType(kind.name, fits, fields)


def _q2_k(weight: QuantizedWeight) -> list[Tensor]:
    (_, scale, scales), (_, minimum, minimums) = _factors(weight)
    codes = _side_by_side(_blocks(weight, SUPER_BLOCK), 2, BLOCK)
    return [(scales + 16 * minimums).to(torch.uint8), codes, scale.half(), minimum.half()]


def _unit_and_six_bits(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """For signed multiples, which are stored with 32 added."""
    _, unit, multiples = _factors(weight)[0]
    return unit.half(), (multiples + 32).to(torch.uint8)


def _q3_k(weight: QuantizedWeight) -> list[Tensor]:
    (unit, scales), codes = _unit_and_six_bits(weight), _blocks(weight, SUPER_BLOCK)
    six_bits = [_low_nibbles(scales, 8), _side_by_side(scales >> 4, 2, 4)]
    return [_side_by_side(codes >> 2, 1, BLOCK), _side_by_side(codes & 3, 2, BLOCK), *six_bits, unit]


def _iq4_xs(weight: QuantizedWeight) -> list[Tensor]:
    unit, scales = _unit_and_six_bits(weight)
    return [unit, _side_by_side(scales >> 4, 2, 1), _low_nibbles(scales, 1), _low_nibbles(_blocks(weight, SUPER_BLOCK))]


def _q4_k_or_q5_k(weight: QuantizedWeight) -> list[Tensor]:
    (_, scale, scales), (_, minimum, minimums) = _factors(weight)
    # [2, 4] of each: the first four have a byte each, whose spare bits top up the nibbles of the last four.
    first, last = torch.stack([scales, minimums], -2).to(torch.uint8).chunk(2, -1)
    six_bits = [(first | last >> 4 << 6).flatten(-2), _low_nibbles(last.flatten(-2), 4)]
    codes = _blocks(weight, SUPER_BLOCK)
    fifth_bits = [_side_by_side(codes >> 4, 1, BLOCK)] if weight.scheme.bits == 5 else []
    return [scale.half(), minimum.half(), *six_bits, *fifth_bits, _low_nibbles(codes, BLOCK)]


def _q6_k(weight: QuantizedWeight) -> list[Tensor]:
    (_, scale, scales), codes = _factors(weight)[0], _blocks(weight, SUPER_BLOCK)
    return [_low_nibbles(codes, 2 * BLOCK), _side_by_side(codes >> 4, 2, BLOCK), scales.to(torch.int8), scale.half()]


def _mxfp4(weight: QuantizedWeight) -> list[Tensor]:
    assert weight.block_scales is not None
    return [weight.block_scales[..., None], _low_nibbles(_blocks(weight))]


def _fits_nvfp4(weight: QuantizedWeight) -> bool:
    """The matrix's one float scale goes into a tensor of its own."""
    is_whole = weight.scheme.number == "nvfp4" and weight.in_features % _NVFP4_BLOCK == 0
    return is_whole and bool((weight.scales == weight.scales[0]).all())


def _nvfp4(weight: QuantizedWeight) -> list[Tensor]:
    assert weight.block_scales is not None
    return [weight.block_scales.unflatten(-1, (-1, 4)), _low_nibbles(_blocks(weight, _NVFP4_BLOCK), 8)]


# From the smallest on.
_IN_ORDER = (
    _super_block(ggml_types.Q2_K, _q2_k),
    _super_block(ggml_types.Q3_K, _q3_k),
    _super_block(ggml_types.IQ4_XS, _iq4_xs),
    BlockType("MXFP4", lambda weight: weight.scheme.number == "mxfp4" and bool((weight.scales == 1).all()), _mxfp4),
    BlockType("NVFP4", _fits_nvfp4, _nvfp4),
    BlockType(
        "IQ4_NL",
        lambda weight: weight.scheme == ggml_types.IQ4_NL.scheme,
        lambda weight: [_for_blocks(weight.scales, weight).half(), _low_nibbles(_blocks(weight))],
    ),
    _symmetric("Q4_0", 4),
    _super_block(ggml_types.Q4_K, _q4_k_or_q5_k),
    _with_minimum("Q4_1", 4),
    _symmetric("Q5_0", 5),
    _super_block(ggml_types.Q5_K, _q4_k_or_q5_k),
    _with_minimum("Q5_1", 5),
    _super_block(ggml_types.Q6_K, _q6_k),
    _symmetric("Q8_0", 8),
)
BLOCK_TYPES = {kind.name: kind for kind in _IN_ORDER}


def smallest_that_holds(weight: QuantizedWeight) -> BlockType | None:
    return next((kind for kind in _IN_ORDER if all(map(kind.holds, matrices(weight)))), None)
