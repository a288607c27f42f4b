"""The program of a layer that transforms its inputs: one launch for that, and then the stored matrix's own program."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..scheme import Shape
from ..weight import QuantizedWeight
from .launcher import Launcher
from .plans import Case
from .transforms import transform_inputs

if TYPE_CHECKING:
    from .programs import Biases, BoundCall, Program, Weights

_WIDTH = 256  # inputs for one program, unless a rotation takes more


def stored_case(case: Case) -> Case:
    """What the stored matrix's program is built for. Where each expert has a transform, each pair is an input."""
    is_paired = case.routed is not None and case.scheme.has_own_transform
    return case._replace(routed=case.routed._replace(slots=1)) if case.routed and is_paired else case


class Transformed:
    """Siblings share the launch. They share its result too, unless each has tensors of its own to transform with."""

    def __init__(self, case: Case, stored: "Program", device: torch.device) -> None:
        self.case, self.plan, self.stored = case, stored.plan, stored
        scheme, self._width = case.scheme, max(_WIDTH, case.scheme.rotation or 1)
        self._is_paired = case.routed is not None and scheme.has_own_transform
        self._results = len(case.siblings) if case.siblings and scheme.has_own_transform else 1
        own = torch.int32 if scheme.reordered else None, case.scale_dtype if scheme.is_trellis else None
        types = [(kind,) * self._results if kind and self._results > 1 else kind for kind in own]
        self._launcher = Launcher(
            transform_inputs,
            device,
            (case.dtype, case.dtype, torch.int64 if self._is_paired else None, *types),
            (case.routed.slots, case.routed.experts) if case.routed and self._is_paired else (1, 1),
            warps=1 if self._width == _WIDTH else 8,  # one warp's butterflies need no barrier
            K=case.k,
            ROTATION=scheme.rotation,
            BK=self._width,
            SIBLINGS=self._results,
        )

    def _tensors(self, weight: "Weights") -> tuple[Any, ...]:
        if isinstance(weight, QuantizedWeight):
            return weight.order, weight.column_scales
        return tuple(None if same[0] is None else same for same in zip(*map(self._tensors, weight), strict=True))

    def bind(self, weight: "Weights", bias: "Biases", shape: Shape) -> "BoundCall":
        case, is_paired = self.case, self._is_paired
        rows = shape[0] if case.routed and not is_paired else math.prod(shape)
        multiply = self.stored.bind(weight, bias, (rows, 1) if is_paired else shape)
        launch, grid = self._launcher.bind(*self._tensors(weight)), (rows, -(-case.k // self._width), self._results)

        def call(x: Tensor, ids: Tensor | None, order: Tensor | None) -> Tensor:
            transformed = x.new_empty(self._results * rows, case.k)
            launch(grid, x, transformed, ids if is_paired else None)
            return multiply(transformed, ids, order).view(*shape, case.n)

        return call
