"""Finds the program for a call, and checks it on the layer's own weight before its first use."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import routing
from ..faults import mismatch, warn_once
from ..reference import REFERENCE
from ..scheme import Shape
from ..selfcheck import random_weight, with_random_input_scale
from ..transforms import restore_columns
from ..weight import QuantizedWeight
from . import plans, programs, sorting, tuned
from .first_launch import FirstLaunch
from .plans import Case
from .programs import Program


def fault_of(program: Program, case: Case, weight: QuantizedWeight, bias: Tensor | None) -> str | None:
    """What is wrong with the program's product of random inputs and this weight, if anything."""
    device, generator = weight.codes.device, torch.Generator().manual_seed(0)
    ids = order = None
    if case.routed is None:
        # A binary serves any number of rows, so one whole tile and a part of another are enough.
        shape: Shape = (min(case.rows, program.plan.bm + 3),)
    else:
        count, slots, lone_pairs = case.routed
        # The fewest tokens that give this case's kind of tile.
        tokens = next(t for t in itertools.count(1) if routing.tile_for(t * slots, count) >= case.rows)
        shape = (tokens, slots)
        named = torch.tensor([count - 1, 0, count // 2, count], device="cpu")  # the last is outside the stack
        ids = named[torch.arange(math.prod(shape), device="cpu") % 4].view(shape).to(device)
        order = None if lone_pairs else routing.sort_pairs(ids, count)
    x = torch.randn(shape[0], case.k, generator=generator, dtype=torch.float32, device="cpu").to(device, case.dtype)

    def expected_of(probe: QuantizedWeight) -> Tensor:
        if not program.plan.rounds_inputs:
            probe = probe.replace(scheme=probe.scheme._replace(activations=None), input_scale=None)
        return REFERENCE.linear(x, probe, bias) if ids is None else REFERENCE.experts(x, probe, ids)

    if weight.input_scale is not None:  # the layer's own suits other inputs than these
        weight = with_random_input_scale(weight, weight.input_scale.dtype, generator)
    expected = expected_of(weight)
    is_telling = expected.isfinite().all() and (expected != (0 if bias is None else bias)).any()
    if not is_telling:  # such as a placeholder, or a layer of zeros
        stand_in = random_weight(weight.shape, case.scheme, case.scale_dtype, device=device)
        weight = stand_in.replace(input_scale=weight.input_scale)
        expected = expected_of(weight)
    return mismatch(program.bind(weight, bias, shape)(x, ids, order), expected)


@functools.cache
def program_for(case: Case, device: torch.device) -> FirstLaunch[Program]:
    if case.dtype == torch.bfloat16 and not case.gpu.has_tensor_cores:
        warn_once("This GPU has no bfloat16 units, so prompts are read slowly. dtype=torch.float16 is much quicker.")
    chosen = dict.fromkeys([tuned.plan_for(case, device), plans.plainest(case)])
    options = {f"the plan {plan}": functools.partial(programs.build, case, plan, device) for plan in chosen}
    return FirstLaunch(str(case), device, options, lambda program, *layer: fault_of(program, case, *layer))


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0


def _aligned(tensor: Tensor) -> Tensor:
    """Binaries count on it. torch's allocations are, so only a view into a larger tensor may need the copy."""
    return tensor if is_aligned(tensor) else tensor.clone()


def _aligned_weight(weight: QuantizedWeight) -> QuantizedWeight:
    return weight if all(map(is_aligned, weight.tensors().values())) else weight.map(_aligned)


def multiply(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor | None, order: Tensor | None
) -> Tensor:
    """The operands have been through `operands.checked`."""
    shape = tuple(x.shape[:-1] if ids is None else ids.shape)
    if 0 in shape:
        return x.new_empty(*shape, weight.shape[-2])
    if x.is_cuda and not is_aligned(weight.codes):
        warn_once("A packed weight does not start on 16 bytes, so each call copies it. Clone it once to avoid that.")
    weight, bias = _aligned_weight(weight), None if bias is None else _aligned(bias)
    program = program_for(programs.case_of(weight, bias, x.dtype, shape), x.device).get(weight, bias)
    if ids is not None and order is None and routing.is_sorted(ids.numel(), weight.shape[0]):
        order = sorting.sorter(x.device).get()(ids, weight.shape[0])
    return program.bind(weight, bias, shape)(_aligned(x), ids, order)


def _apart(joint: Tensor, case: Case) -> list[Tensor]:
    shape = joint.shape[:-1]
    parts = joint.flatten().split([shape.numel() * n for n in case.siblings])
    return [part.view(*shape, n) for part, n in zip(parts, case.siblings, strict=True)]


def _fault_of_siblings(program: Program, case: Case, weights: Any, biases: Any) -> str | None:
    """Against each layer's own program, which has been checked."""
    shape, generator = (min(case.rows, program.plan.bm + 3), case.k), torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(
        weights[0].codes.device, case.dtype
    )
    found = _apart(program.bind(weights, biases, x.shape[:1])(x, None, None), case)
    expected = [multiply(x, weight, biases and biases[at], None, None) for at, weight in enumerate(weights)]
    return next(filter(None, map(mismatch, found, expected)), None)


@functools.cache
def _program_for_siblings(case: Case, device: torch.device) -> FirstLaunch[Program]:
    options = {f"the plan {plans.default(case)}": lambda: programs.build(case, plans.default(case), device)}
    return FirstLaunch(str(case), device, options, lambda program, *layers: _fault_of_siblings(program, case, *layers))


def siblings_case(
    weights: Sequence[QuantizedWeight], biases: Sequence[Any], dtype: torch.dtype, shape: Shape
) -> Case | None:
    """None unless one launch can serve these layers, on the same input."""
    cases = [programs.case_of(weight, bias, dtype, shape) for weight, bias in zip(weights, biases, strict=True)]
    case = cases[0]._replace(n=sum(each.n for each in cases), siblings=tuple(each.n for each in cases))
    tensors = [
        *(bias for bias in biases if bias is not None),
        *(t for weight in weights for t in weight.tensors().values()),
    ]
    is_alike = len({each._replace(n=0) for each in cases}) == 1 and case.scheme.axis == 1
    is_plain = all(tensor.is_contiguous() and is_aligned(tensor) for tensor in tensors)
    return case if is_alike and is_plain and plans.serves_siblings(case, plans.default(case)) else None


def multiply_siblings(x: Tensor, weights: tuple[QuantizedWeight, ...], biases: Any, case: Case) -> list[Tensor]:
    """`biases` is a tuple, or None. The results are views of one tensor."""
    program = _program_for_siblings(case, x.device).get(weights, biases)
    return _apart(program.bind(weights, biases, x.shape[:-1])(_aligned(x.contiguous()), None, None), case)


@functools.cache
def _expansion_for(case: Case, device: torch.device) -> FirstLaunch[Any]:
    options = {"expansion": lambda: programs.build(case, plans.expansion(case), device)}
    return FirstLaunch(str(case), device, options, lambda program, weight: fault_of(program, case, weight, None))


def expand(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    weight = _aligned_weight(weight)
    program = _expansion_for(programs.case_of(weight, None, dtype, plans.BUCKETS[-1:]), weight.codes.device).get(weight)
    stored = program.stored if weight.scheme.transforms_inputs else program
    return restore_columns(stored.bind_rows(weight)(0, weight.shape[0]), weight).to(dtype)


def forget() -> None:
    """Plan, compile and check afresh. Layers that are bound already keep their programs."""
    for cached in (program_for, _program_for_siblings, _expansion_for, sorting.sorter):
        cached.cache_clear()
    tuned.forget()
