"""`tune`."""

import torch
from transformers.utils import logging

from hf_quant_kernels import Scheme
from hf_quant_kernels.triton import TritonKernel

from ..checkpoints import folders
from ..nn import packed_modules
from ..nn.linear import QuantConv1D, QuantLinear
from .common import checked_device


def run(name: str, again: bool, device: str | None, trust: bool) -> None:
    logging.disable_progress_bar()
    where = torch.empty(0, device=checked_device(device)).device
    if TritonKernel().refusal(Scheme(4, 64), 64, torch.float16, where):
        raise ValueError(f"tune needs Triton and a CUDA or ROCm GPU, and would run on {where}. A CPU needs no tuning.")
    from hf_quant_kernels.triton import tuned, tuning

    folder = folders.find_folder(name)
    if not folders.quantization_config(folder):
        raise ValueError(f"{name} is not quantized. Run `hf-quant-ext quantize` on it first.")
    # Only shapes matter, so the weights stay mapped on the CPU.
    layers = [layer for _, layer in packed_modules(folders.load(folder, trust, device_map="cpu"))]
    kinds = dict.fromkeys(
        (m.packed.shape, m.scheme, m.dtype, m.packed.scales.dtype)
        for m in layers
        if isinstance(m, QuantLinear | QuantConv1D)
    )
    if not kinds:
        raise ValueError(f"{name} has no linear layer that hf-quant-ext runs. Experts are not tuned.")
    for shape, scheme, dtype, scale_dtype in kinds:
        for case, plan, speedup in tuning.tune(shape, scheme, dtype, where, again=again, scale_dtype=scale_dtype):
            print(
                f"{case}: {plan} ({'saved earlier' if speedup is None else f'{speedup:.2f} times the default'})",
                flush=True,
            )
    print(f"Saved in {tuned.path_for(where)}")
