"""Our C kernel as one of vLLM's mixed-precision kernels, for CPU builds that have none for a layer."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.platforms import PlatformEnum

import hf_quant_kernels as kernels
from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.cpu import CpuKernel

from ...utils import compat


def _scheme(config: Any) -> Scheme:
    size = config.group_size if 0 < config.group_size < config.partition_weight_shape[0] else None
    return Scheme(config.weight_type.size_bits, size, 1, "int" if config.zero_points else "none")


def _rows_first(parameter: Any) -> Tensor:
    return (parameter.data.T if parameter.output_dim else parameter.data).contiguous()


class HfQuantExtCpuKernel(MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        try:
            kind, scheme = config.weight_type, _scheme(config)
            middle = 0 if config.zero_points else 1 << (kind.size_bits - 1)
            if not kind.is_integer() or kind.is_signed() or kind.bias != middle or getattr(config, "has_g_idx", False):
                return False, f"it does not read {kind} weights in this arrangement"
            # vLLM's own kernel claims every 4-bit layer, even in builds that lack it, and computes in 16 bits only.
            own = hasattr(torch.ops._C, "cpu_gemm_wna16") and "CPUWNA16LinearKernel" not in envs.VLLM_DISABLED_KERNELS
            if own and scheme.bits == 4 and config.act_type != torch.float32:
                return False, "this build has a kernel of its own"
            refusal = CpuKernel().refusal(
                scheme, config.partition_weight_shape[0], config.act_type, torch.device("cpu")
            )
        except AttributeError as error:
            return False, f"this vLLM describes layers in another way ({error})"
        return refusal is None, refusal

    def process_weights_after_loading(self, layer: Any) -> None:
        codes, scales, zeros = self._get_weight_params(layer)[:3]
        zeros = _rows_first(zeros) if self.config.zero_points else None
        width = self.config.partition_weight_shape[0]
        layer.packed_weight = weight = QuantizedWeight(
            codes=_rows_first(codes),
            scales=_rows_first(scales),
            zeros=zeros,
            scheme=_scheme(self.config),
            in_features=width,
        )
        weight.check()
        codes.data, scales.data = weight.codes, weight.scales  # one copy stays

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return kernels.linear(x, layer.packed_weight, bias, "cpu")


def register() -> None:
    if HfQuantExtCpuKernel.__abstractmethods__:
        raise TypeError(f"it requires {', '.join(sorted(HfQuantExtCpuKernel.__abstractmethods__))}")
    candidates = getattr(linear, compat.VLLM_KERNELS)[PlatformEnum.CPU]
    if HfQuantExtCpuKernel not in candidates:
        last_resort = next(
            (at for at, kernel in enumerate(candidates) if "CPUWNA16" in kernel.__name__), len(candidates)
        )
        candidates.insert(last_resort, HfQuantExtCpuKernel)
