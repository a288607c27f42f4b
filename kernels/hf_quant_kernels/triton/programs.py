"""A plan, compiled. Binding it to a layer and an input shape settles everything but the addresses of one call.

A call allocates what it needs from torch and keeps nothing, so it is safe on any stream or thread and in a CUDA graph.
Nothing here waits for the device.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import routing, trellis
from ..scheme import Shape
from ..weight import QuantizedWeight
from . import eight_bit, kernels, tiles
from .gpus import gpu_of
from .launcher import ANY_SIZE, Launcher
from .pair_assembly import assembly
from .plans import Case, LaunchPlan, Routed, bucket, codes_in_a_thread, register_limit
from .transformed import Transformed, stored_case
from .trellis import expand_trellis, trellis_gemm
from .wide_gemv import wide_gemv

# Takes x, and for experts the ids and their order. x is contiguous and starts on 16 bytes.
BoundCall = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]

# For siblings, a tuple of each.
Weights = QuantizedWeight | tuple[QuantizedWeight, ...]
Biases = Tensor | tuple[Tensor, ...] | None

# The most weights that are expanded at once.
_SLAB = 1 << 26


class Program(Protocol):
    plan: LaunchPlan

    def bind(self, weight: Weights, bias: Biases, shape: Shape) -> BoundCall:
        """For outputs of [*shape, N]. The caller keeps the tensors alive. Siblings fill it one after another."""


def case_of(weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, shape: Shape) -> Case:
    """For outputs of [*shape, N]. For experts, `shape` is that of the ids."""
    codes, count, routed = weight.codes, math.prod(shape), None
    if codes.dim() == 2:
        rows = bucket(count)
    else:
        rows = routing.tile_for(count, len(codes))
        routed = Routed(len(codes), shape[1], 1 << (count - 1).bit_length() if rows == 1 else 0)
    bias_dtype, static_dtype = (None if tensor is None else tensor.dtype for tensor in (bias, weight.input_scale))
    dtypes = weight.scales.dtype, bias_dtype, static_dtype
    return Case(codes.shape[-2], weight.in_features, weight.scheme, dtype, rows, gpu_of(codes.device), *dtypes, routed)


def build(case: Case, plan: LaunchPlan, device: torch.device) -> Program:
    kinds: dict[str, Callable[..., Program]] = {
        "gemv": Gemv,
        "wide_gemv": Gemv,
        "gemm": Gemm,
        "gemm_8bit": Gemm8,
        "round_8bit": RoundedGemm8,
        "trellis": TrellisGemm,
        "expand": Expand,
    }
    stored = kinds[plan.kernel](stored_case(case), plan, device)
    return Transformed(case, stored, device) if case.scheme.transforms_inputs else stored


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


def _for_each(case: Case, *types: torch.dtype | None) -> tuple[Any, ...]:
    return tuple((kind,) * len(case.siblings) if case.siblings and kind else kind for kind in types)


def _weight_types(case: Case) -> tuple[Any, ...]:
    zeros = {"int": torch.int32, "float": case.scale_dtype}.get(case.scheme.zero_point)
    zeros = case.scale_dtype if case.scheme.is_trellis else zeros
    return _for_each(case, torch.int32, case.scale_dtype, torch.uint8 if case.scheme.has_block_scales else zeros)


def _layer_types(case: Case) -> tuple[Any, ...]:
    return *_for_each(case, case.bias_dtype), *_weight_types(case)


def _operands(weight: Weights) -> tuple[Any, ...]:
    if isinstance(weight, QuantizedWeight):
        return weight.operands()
    return tuple(None if same[0] is None else same for same in zip(*(each.operands() for each in weight), strict=True))


def _static_scale(weight: Weights) -> Tensor | None:
    return weight.input_scale if isinstance(weight, QuantizedWeight) else None


def _weight_sizes(case: Case) -> tuple[Any, int]:
    return case.siblings or case.n, case.scheme.grid(case.n, case.k)[0]


def _routing_sizes(case: Case) -> tuple[int, int]:
    return (case.routed.slots, case.routed.experts) if case.routed else (1, 1)


def _weight_constants(case: Case, plan: LaunchPlan) -> dict[str, Any]:
    return {
        "K": case.k,
        "BITS": case.scheme.bits,
        "GROUP": case.group,
        "SPAN": math.gcd(case.group, plan.bk),
        "ZEROS": tiles.GRIDS.index(case.scheme.zero_point if case.scheme.is_integer else case.scheme.number),
        "PAIRS": case.in_pairs and not plan.run,
        "SIBLINGS": len(case.siblings) or 1,
        "OWN_INPUTS": case.scheme.has_own_transform,
        "BN": plan.bn,
        "BK": plan.bk,
        "warps": plan.warps,
        "stages": plan.stages,
    }


def _trellis_constants(case: Case) -> dict[str, Any]:
    multiplier = trellis.MULTIPLIERS[case.scheme.bits] << trellis.WORD_BITS - trellis.STATE_BITS
    return {"K": case.k, "BITS": case.scheme.bits, "MULTIPLIER": multiplier, "DP4A": case.gpu.capability >= 61}


def _fragment_constants(case: Case, plan: LaunchPlan) -> dict[str, Any]:
    code, constraints = assembly(case.scheme.bits, case.dtype) if plan.run and case.has_pair_assembly else (None, None)
    is_hopper = case.gpu.capability == 90
    return {"HELD": codes_in_a_thread(case), "ASSEMBLY": code, "CONSTRAINTS": constraints, "WGMMA": is_hopper}


class Gemv:
    def __init__(self, case: Case, plan: LaunchPlan, device: torch.device) -> None:
        self.case, self.plan = case, plan
        types = (case.dtype, case.dtype, torch.int64 if case.routed else None, *_layer_types(case))
        sizes = (*_weight_sizes(case), *_routing_sizes(case))
        kernel = wide_gemv if plan.kernel == "wide_gemv" else kernels.gemv
        self._launcher = Launcher(kernel, device, types, sizes, **_weight_constants(case, plan))

    def bind(self, weight: Weights, bias: Biases, shape: Shape) -> BoundCall:
        launch = self._launcher.bind(bias, *_operands(weight))
        grid, out_shape = (math.prod(shape), _ceil(self.case.n, self.plan.bn), 1), (*shape, self.case.n)

        def call(x: Tensor, ids: Tensor | None, order: Tensor | None) -> Tensor:
            out = x.new_empty(*out_shape)
            launch(grid, x, out, ids)
            return out

        return call


class Gemm:
    def __init__(self, case: Case, plan: LaunchPlan, device: torch.device) -> None:
        self.case, self.plan, self._device = case, plan, device
        self._sorted = case.routed is not None and not case.routed.lone_pairs and plan.bm > 1
        self._launcher = self._compile(device)

    def _varying_types(self, input_dtype: torch.dtype) -> tuple[torch.dtype | int | None, ...]:
        scratch = torch.int64 if self.plan.split > 1 else None
        ids, order = torch.int64 if self.case.routed else None, torch.int32 if self._sorted else None
        return input_dtype, self.case.dtype, scratch, ids, order, ANY_SIZE

    def _compile(self, device: torch.device) -> Launcher:
        case, plan = self.case, self.plan
        types = (*self._varying_types(case.dtype), *_layer_types(case))
        sizes = (*_weight_sizes(case), *_routing_sizes(case))
        tiling = {"BM": plan.bm, "SPLIT": plan.split, "RUN": plan.run, "WARPS": plan.warps}
        constants = _weight_constants(case, plan) | tiling | _fragment_constants(case, plan)
        return Launcher(kernels.gemm, device, types, sizes, registers=register_limit(case, plan), **constants)

    def _tensors(self, weight: Weights) -> tuple[Any, ...]:
        return _operands(weight)

    def bind(self, weight: Weights, bias: Biases, shape: Shape) -> BoundCall:
        case, plan, m = self.case, self.plan, math.prod(shape)
        if case.routed is None:
            row_tiles = _ceil(m, plan.bm)
        else:
            row_tiles = routing.order_length(m, case.routed.experts) // plan.bm if self._sorted else m
        grid = (row_tiles, _ceil(case.n, plan.bn), plan.split)
        # As outputs.store_sums lays it out.
        count = grid[0] * grid[1]
        scratch_words = _ceil(count, 16) * 16 + count * plan.split * plan.bm * plan.bn // 2 if plan.split > 1 else 0
        launch = self._launcher.bind(bias, *self._tensors(weight))
        out_shape, dtype, device, empty = (*shape, case.n), case.dtype, self._device, torch.empty
        is_sorted = self._sorted

        def call(x: Tensor, ids: Tensor | None, order: Tensor | None) -> Tensor:
            out = empty(*out_shape, dtype=dtype, device=device)
            scratch = empty(scratch_words, dtype=torch.int64, device=device) if scratch_words else None
            launch(grid, x, out, scratch, ids, order if is_sorted else None, m)
            return out

        return call


class TrellisGemm(Gemm):
    def _compile(self, device: torch.device) -> Launcher:
        case, plan = self.case, self.plan
        types, sizes = (
            (*self._varying_types(case.dtype), *_layer_types(case)),
            (case.siblings or case.n, *_routing_sizes(case)),
        )
        tiling = {"BK": plan.bk, "BM": plan.bm, "SPLIT": plan.split, "SIBLINGS": len(case.siblings) or 1}
        return Launcher(
            trellis_gemm, device, types, sizes, plan.warps, plan.stages, **_trellis_constants(case) | tiling
        )


class Gemm8(Gemm):
    """Rounds its inputs as it goes."""

    def _layout(self) -> dict[str, Any]:
        case = self.case
        scales_at = _ceil(case.k, 16) * 16
        pitch = _ceil(scales_at + 4 * _ceil(case.k, case.group), 128) * 128
        return {"K": case.k, "GROUP": case.group, "FP8": case.is_fp8, "PITCH": pitch, "SCALES_AT": scales_at}

    def _input_dtype(self) -> torch.dtype:
        return self.case.dtype

    def _compile(self, device: torch.device) -> Launcher:
        case, plan = self.case, self.plan
        types = (*self._varying_types(self._input_dtype()), *_layer_types(case)[:3], case.static_dtype)
        tiling = {"BN": plan.bn, "BK": plan.bk, "BM": plan.bm, "SPLIT": plan.split, "SIBLINGS": len(case.siblings) or 1}
        sizes = (case.siblings or case.n, *_routing_sizes(case))
        options: dict[str, Any] = {"warps": plan.warps, "stages": plan.stages, "registers": register_limit(case, plan)}
        return Launcher(eight_bit.gemm_8bit, device, types, sizes, **self._layout() | tiling | options)

    def _tensors(self, weight: Weights) -> tuple[Any, ...]:
        return *_operands(weight)[:2], _static_scale(weight)


class RoundedGemm8(Gemm8):
    """Rounds its inputs in a launch before."""

    def __init__(self, case: Case, plan: LaunchPlan, device: torch.device) -> None:
        super().__init__(case, plan, device)
        # A few rows leave the GPU idle, so each is read in one go.
        width = min(1 << (case.group - 1).bit_length(), 8192 if case.rows <= 64 else 1024)
        types, warps = (case.dtype, self._input_dtype(), case.static_dtype), min(max(width // 256, 4), 16)
        self._rounder = Launcher(eight_bit.round_inputs, device, types, warps=warps, **self._layout(), BK=width)

    def _input_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.case.is_fp8 else torch.int8

    def bind(self, weight: Weights, bias: Biases, shape: Shape) -> BoundCall:
        multiply, launch = super().bind(weight, bias, shape), self._rounder.bind(_static_scale(weight))
        tokens, dtype = shape[0] if self.case.routed else math.prod(shape), self._input_dtype()
        grid, rounded_shape = (tokens, _ceil(self.case.k, self.case.group), 1), (tokens, self._layout()["PITCH"])

        def call(x: Tensor, ids: Tensor | None, order: Tensor | None) -> Tensor:
            rounded = x.new_empty(*rounded_shape, dtype=dtype)
            launch(grid, x, rounded)
            return multiply(rounded, ids, order)

        return call


class Expand:
    """Dequantizes the weight, a slab at a time, for the vendor's matmul."""

    def __init__(self, case: Case, plan: LaunchPlan, device: torch.device) -> None:
        self.case, self.plan = case, plan
        types = (case.dtype, ANY_SIZE, ANY_SIZE, *_weight_types(case))
        if case.scheme.is_trellis:
            self._launcher = Launcher(expand_trellis, device, types, BK=plan.bk, **_trellis_constants(case))
        else:
            self._launcher = Launcher(
                kernels.expand, device, types, _weight_sizes(case), **_weight_constants(case, plan)
            )

    def bind_rows(self, weight: QuantizedWeight) -> Callable[[int, int], Tensor]:
        """A function that gives the stored matrix's rows [start, end)."""
        case, plan, device = self.case, self.plan, weight.codes.device
        launch = self._launcher.bind(*weight.operands())

        def dense_rows(start: int, end: int) -> Tensor:
            dense = torch.empty(end - start, case.k, dtype=case.dtype, device=device)
            launch((_ceil(end - start, plan.bn), _ceil(case.k, plan.bk), 1), dense, start, end)
            return dense

        return dense_rows

    def bind(self, weight: Any, bias: Any, shape: Shape) -> BoundCall:
        dense_rows, n, height = (
            self.bind_rows(weight),
            self.case.n,
            max(1, _SLAB // self.case.k // self.plan.bn) * self.plan.bn,
        )

        def call(x: Tensor, ids: Tensor | None, order: Tensor | None) -> Tensor:
            outputs = []
            for start in range(0, n, height):
                part = None if bias is None else bias[start : start + height].to(x.dtype)
                outputs.append(F.linear(x, dense_rows(start, min(start + height, n)), part).to(x.dtype))
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

        return call
