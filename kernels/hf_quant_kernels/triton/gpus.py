"""What plans need to know of a GPU."""

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    capability: int  # NVIDIA's, such as 90 for sm_90; 0 on ROCm
    multiprocessors: int

    @property
    def is_amd(self) -> bool:
        return self.capability == 0

    @property
    def has_tensor_cores(self) -> bool:
        """As Triton sees it: it no longer uses those of Volta and Turing."""
        return self.is_amd or self.capability >= 80

    @property
    def has_tensor_memory(self) -> bool:
        """Blackwell for data centres."""
        return 100 <= self.capability < 120

    @property
    def has_fp8_units(self) -> bool:
        """For e4m3 values. AMD's first FP8 units use another encoding."""
        return self.capability >= 89


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(90, 4)  # Triton's interpreter, which is slow, so it is given few programs
    found = torch.cuda.get_device_properties(device)
    return Gpu(0 if torch.version.hip else 10 * found.major + found.minor, found.multi_processor_count)
