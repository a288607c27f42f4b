"""The calibration of a whole model, for every method."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers.utils import logging

from hf_quant_kernels import QuantizedWeight

from .. import workspace
from ..devices import ieee_float32, input_device
from ..messages import listed, size, warn
from ..nn import make_packed, packed_modules
from ..structure import Layer, by_block
from . import cache_scales, samples, sensitivity
from .blocks import BlockSolver
from .lockstep import Call, visits
from .preprocessing import Preprocessing
from .sources import Records
from .streaming import Streaming

if TYPE_CHECKING:
    from ..configs import ExtConfig
    from ..selection import Plan


class Calibration:
    def __init__(self, model: Any, config: "ExtConfig", plan: "Plan", download: dict[str, Any]) -> None:
        """Made before the weights load, so that data that does not suit the model costs no time."""
        self.model, self.config, self.plan = model, config, plan
        self.batches: list[samples.Batch] = []
        self.left_over = False
        samples.check_runs(model)
        if isinstance(config.calibration_data, Records):
            self.batches, self.left_over = samples.from_records(
                Preprocessing(model, download), config.calibration_data, config.calib_size, config.seed
            )
        else:
            samples.check_can_write(model)
        self.scales_cache = bool(getattr(config, "kv_cache_quant_targets", None))
        if self.scales_cache:
            cache_scales.attention_modules(model)
        self.solver = BlockSolver(plan.schemes, getattr(config, "force_static", config.method == "fp8"))
        self.unreached: list[str] = []
        self.idle_experts = 0

    def run(self, devices: dict[Layer, torch.device]) -> dict[str, Any]:
        """Quantizes the layers, whose float weights may be on the CPU, onto their devices. Returns what to record."""
        with ieee_float32(), _without_hub_kernels(self.model):
            return self._run(devices)

    def _run(self, devices: dict[Layer, torch.device]) -> dict[str, Any]:
        model, config, source = self.model, self.config, "given" if self.batches else "self"
        blocks = by_block(model, devices)
        with Streaming(blocks, devices) as streaming:
            if streaming.bytes and not self.batches:
                warn(
                    f"{size(streaming.bytes)} of float weights do not fit on the GPU, and are copied there for each "
                    "token that the model writes to calibrate on. A file of text as calibration_data is much quicker."
                )
            written = [] if self.batches else list(samples.self_written(model, config.calib_size, config.seed))
            batches = [samples.completed(model, batch) for batch in self.batches or samples.batched(written)]
            if getattr(config, "target_bits", None) is not None:
                with streaming.saving_for_backward(model):
                    sensitivity.choose_widths(model, config, self.plan, list(devices), batches)
        tokens, names = (
            sum(map(samples.count_tokens, batches)),
            {module: name for name, module in model.named_modules()},
        )
        what = f"Calibrating on {tokens} tokens" + " (part of the data)" * self.left_over
        with contextlib.closing(visits(model, batches, list(blocks))) as stops:
            for block, calls in logging.tqdm(stops, total=len(blocks), desc=what, unit="block"):
                self._quantize(f"block.{names[block]}", block, blocks[block], calls, devices)
        if self.scales_cache:
            cache_scales.calibrate(model, batches)
        for _, module in packed_modules(model):
            module.backend = config.backend
        return {"tokens": tokens, "data": source, "notes": self._notes(list(devices))}

    def _quantize(self, name: str, block: nn.Module, layers: list[Layer], calls: list[Call], devices: Any) -> None:
        space, parameters = workspace.current(), dict(block.named_parameters())
        if (tensors := space.find(name)) is None:
            solution = self.solver.solve(block, layers, calls, devices[layers[0]])
            tensors = {
                f"{x.name}/{field}": t
                for x, weight in solution.weights.items()
                for field, t in weight.tensors().items()
            }
            tensors |= {key: solution.vectors[value] for key, value in parameters.items() if value in solution.vectors}
            tensors = space.spill(name, tensors)
            self.unreached += solution.unreached
            self.idle_experts += solution.idle_experts
        for key in parameters.keys() & tensors.keys():
            parameters[key].data = tensors[key].to(parameters[key].device)
        for layer in layers:
            codes, scales, zeros, static = (
                tensors.get(f"{layer.name}/{f}") for f in ("codes", "scales", "zeros", "input_scale")
            )
            assert codes is not None and scales is not None
            scheme = self.plan.schemes[layer.name]
            if scheme.activations == "static" and static is None:
                scheme = scheme._replace(activations="dynamic")
            weight = QuantizedWeight(codes, scales, zeros, scheme, layer.shape[-1], static)
            # Later blocks see this one's output, so it runs on the one backend that every machine has.
            make_packed(layer.slot, weight.to(devices[layer]), scales.dtype, "reference")

    def _notes(self, layers: list[Layer]) -> list[str]:
        notes = []
        moved = [x.name for x in layers if x.slot.holder and x.slot.holder.scheme != self.plan.schemes[x.name]]
        if moved:
            notes.append(f"These layers stay dynamic, as one static scale does not serve them: {listed(moved)}.")
        if self.unreached:
            notes.append(
                f"No calibration sample reached these layers, so they are uncalibrated: {listed(self.unreached)}."
            )
        if self.idle_experts:
            notes.append(
                f"{self.idle_experts} experts were chosen by no token, and are calibrated on other experts' tokens."
            )
        for note in notes:
            warn(note)
        return notes + ["Only part of the data was needed; calib_size sets how much is used."] * self.left_over


@contextlib.contextmanager
def _without_hub_kernels(model: Any) -> Iterator[None]:
    """On a GPU, newer transformers swaps some in. They may use TF32 whatever the setting, or have no gradient."""
    swapped = hasattr(model, "reset_kernels") and model.use_kernels and input_device(model).type != "cpu"
    mode = model.kernels_mode if swapped else None
    if swapped:
        model.reset_kernels()
    yield
    if swapped:
        model.set_use_kernels(True, mode=mode)
