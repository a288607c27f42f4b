"""A small random problem that a kernel must get right before it runs a model."""

import math
from typing import TYPE_CHECKING

import torch

from . import trellis
from .faults import failure_of, mismatch
from .reference import REFERENCE
from .scheme import Scheme
from .weight import QuantizedWeight

if TYPE_CHECKING:
    from .dispatch import Kernel

# One row count for each path that a kernel takes by batch size.
_ROWS = (1, 9, 70, 260)


def random_weight(
    shape: tuple[int, ...], scheme: Scheme, dtype: torch.dtype, seed: int = 0, device: torch.device | str = "cpu"
) -> QuantizedWeight:
    """Uniform codes and zeros, scaled so that outputs are about as large as inputs."""
    generator = torch.Generator(device).manual_seed(seed)
    if scheme.is_trellis:
        return _random_trellis(shape, scheme, dtype, generator)
    levels = 1 << scheme.bits
    grid = (*shape[:-2], *scheme.grid(*shape[-2:]))
    codes = torch.randint(levels, shape, generator=generator, dtype=torch.uint8, device=device)
    if not (number := scheme.number_format).is_integer:
        values = torch.randn(shape, generator=generator, device=device) * (number.max_value / 7)
        codes = number.encode(number.nearest(values, scheme.bits))
    scales, zeros = torch.rand(2, *grid, generator=generator, dtype=torch.float32, device=device)
    scales = (scales + 0.5) * 2 / (levels * shape[-1] ** 0.5)
    weight = QuantizedWeight.from_codes(codes, scales.to(dtype), zeros * (levels - 0.01), scheme)
    if number.block_scale is not None:
        weight = weight.replace(
            scales=weight.scales[..., :1].contiguous(), block_scales=number.block_scale.encode(2 ** (3 * zeros - 1))
        )
    if scheme.reordered:
        draws = torch.rand(*shape[:-2], shape[-1], generator=generator, device=device)
        weight = weight.replace(order=draws.argsort().int())
    return with_random_input_scale(weight, dtype, generator) if scheme.activations == "static" else weight


def _random_trellis(
    shape: tuple[int, ...], scheme: Scheme, dtype: torch.dtype, generator: torch.Generator
) -> QuantizedWeight:
    shapes, device = scheme.shapes(shape), generator.device
    codes = torch.randint(-(1 << 31), 1 << 31, shapes["codes"], generator=generator, dtype=torch.int32, device=device)

    def scales(field: str, size: float) -> torch.Tensor:
        draws = torch.rand(shapes[field], generator=generator, dtype=torch.float32, device=device) - 0.5
        return ((draws + draws.sign() / 2) * size).to(dtype)

    return QuantizedWeight(
        codes=codes,
        scales=scales("scales", shape[-1] ** -0.5),
        tile_scales=scales("tile_scales", 4 / trellis.LARGEST_VALUE),
        column_scales=scales("column_scales", 1),
        scheme=scheme,
        in_features=shape[-1],
    )


def with_random_input_scale(weight: QuantizedWeight, dtype: torch.dtype, generator: torch.Generator) -> QuantizedWeight:
    """One that suits standard normal inputs."""
    ranges = 3 + torch.rand(*weight.shape[:-2], 1, generator=generator, dtype=torch.float32, device=generator.device)
    return weight.replace(input_scale=(ranges / weight.scheme.number_format.max_value).to(weight.codes.device, dtype))


@torch.no_grad()
def disagreement(kernel: "Kernel", scheme: Scheme, dtype: torch.dtype, device: torch.device) -> str | None:
    """What goes wrong when `kernel` runs `scheme`, or None if it matches the reference."""
    group, rotation = scheme.group_size or 32, scheme.rotation or 1
    grouped = group * -(-96 // group)
    rows, columns = (40, grouped) if scheme.axis == 1 else (grouped, 96)
    rows, columns = -(-rows // scheme.row_unit) * scheme.row_unit, math.lcm(columns, rotation)
    stack = random_weight((2, rows, columns), scheme, dtype).to(device)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(max(_ROWS), columns, generator=generator, device="cpu").to(device, dtype)
    bias = torch.randn(rows, generator=generator, device="cpu").to(device, dtype)
    ids = torch.randint(2, (_ROWS[2], 2), generator=generator, device="cpu").to(device)
    cases = [("linear", (x[:count], stack.expert(1), bias)) for count in _ROWS]
    cases += [("experts", (x[:count], stack, ids[:count])) for count in (1, len(ids))]
    for method, arguments in cases:
        expected = getattr(REFERENCE, method)(*arguments)
        try:
            problem = mismatch(getattr(kernel, method)(*arguments), expected)
        except Exception as error:  # native code raises all kinds
            problem = failure_of(error)
        if problem is not None:
            return f"{problem} for {scheme} in {dtype}"
    return None
