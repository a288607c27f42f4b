"""Compiles and launches generated kernels."""

import functools
import hashlib
import itertools
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..faults import mismatch
from ..triton.first_launch import FirstLaunch
from ..triton.launcher import ANY_SIZE, Launch, Launcher
from .codegen import Section, write
from .nodes import Graph, Node, Ref

_VALUES_A_WARP, _MOST_WARPS = 256, 16


def _compile(source: str, types: tuple[Any, ...], warps: int, device: torch.device) -> Launch:
    name = f"<fused {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # where Triton looks for the source
    space: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), space)
    return Launcher(triton.jit(space["fused"]), device, types, warps=warps).bind()


@functools.cache
def kernel_for(source: str, types: tuple[Any, ...], warps: int, device: torch.device) -> FirstLaunch[Launch]:
    options = {"its kernel": lambda: _compile(source, types, warps, device)}
    return FirstLaunch("fused operations", device, options, lambda launch, kernel, inputs: kernel.fault(launch, inputs))


class FusedKernel:
    """The operation of a node that computes some sections. Blocks that are built alike share its binary."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self._source, inputs = write(sections)
        self._inputs = tuple(Ref(buffer, dtype, (1,), (1,)) for buffer, dtype in inputs)
        self._outputs = tuple(ref for section in sections for ref in section.stored)
        self._replaced = [formula.node for section in sections for formula in section.formulas.values()]
        self._starts = [0, *itertools.accumulate(section.programs for section in sections)]
        self._types = (*(ref.dtype for ref in (*self._inputs, *self._outputs)), *[ANY_SIZE] * len(self._starts))
        self._warps = min(max(max(section.widest for section in sections) // _VALUES_A_WARP, 1), _MOST_WARPS)

    @classmethod
    def node(cls, sections: Sequence[Section]) -> Node:
        kernel = cls(sections)
        return Node(kernel, kernel._inputs, {}, kernel._outputs)

    def build(self, device: torch.device) -> Launch:
        """Without a check."""
        return _compile(self._source, self._types, self._warps, device)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        checked = kernel_for(self._source, self._types, self._warps, inputs[0].device)
        return self._run(checked.get(self, inputs), inputs)

    def _run(self, launch: Launch, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = [inputs[0].new_empty_strided(ref.shape, ref.strides, dtype=ref.dtype) for ref in self._outputs]
        launch((self._starts[-1], 1, 1), *inputs, *outputs, *self._starts)
        return outputs

    def fault(self, launch: Launch, inputs: Sequence[Tensor]) -> str | None:
        """Compares it with the operations that it replaces."""
        held = {ref.buffer: tensor for ref, tensor in zip(self._inputs, inputs, strict=True)}
        pairs = zip(self._run(launch, inputs), Graph(self._replaced, held, self._outputs).run(), strict=True)
        problems = (mismatch(*(tensor.nan_to_num(0, 0, 0) for tensor in pair)) for pair in pairs)
        return next(filter(None, problems), None)
