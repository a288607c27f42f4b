"""The calibration of a whole model, for every method."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import logging

from hf_quant_kernels import QuantizedWeight

from ..config import ExtConfig
from ..config.data.sources import Records
from ..config.selection import Selection
from ..model.structure import Layer, by_block
from ..nn import make_packed, packed_modules
from ..utils import workspace
from ..utils.devices import ieee_float32, input_device
from ..utils.messages import format_names, size, warn
from . import cache_scales, samples, sensitivity
from .blocks import BlockSolver
from .lockstep import BlockInputs, iter_block_inputs
from .preprocessing import Preprocessing
from .streaming import Streaming


class Calibration:
    def __init__(
        self, model: PreTrainedModel, config: ExtConfig, selection: Selection, download: dict[str, Any]
    ) -> None:
        """Made before the weights load, so that data that does not suit the model costs no time."""
        self.model, self.config, self.selection = model, config, selection
        self.batches: list[samples.Batch] = []
        self.left_over = False
        samples.check_runs(model)
        if isinstance(config.calibration_data, Records):
            self.batches, self.left_over = samples.from_records(
                Preprocessing(model, download), config.calibration_data, config.calib_size, config.seed
            )
        else:
            samples.check_can_write(model)
        self.recipe = config.recipe()
        if self.recipe.cache_scales:
            cache_scales.attention_modules(model)
        self.solver = BlockSolver(selection.schemes, self.recipe)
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
            written = [] if self.batches else list(samples.generate_samples(model, config.calib_size, config.seed))
            batches = [samples.prepare_batch(model, batch) for batch in self.batches or samples.batched(written)]
            if self.recipe.target_bits is not None:
                with streaming.saving_for_backward(model):
                    sensitivity.choose_widths(
                        model, config, self.recipe.target_bits, self.selection, list(devices), batches
                    )
        tokens, names = sum(map(samples.count_tokens, batches)), {m: name for name, m in model.named_modules()}
        what = f"Calibrating on {tokens} tokens{' (part of the data)' if self.left_over else ''}"
        with contextlib.closing(iter_block_inputs(model, batches, list(blocks))) as stops:
            for block, calls in logging.tqdm(stops, total=len(blocks), desc=what, unit="block"):
                self._quantize(f"block.{names[block]}", block, blocks[block], calls, devices)
        if self.recipe.cache_scales:
            cache_scales.calibrate(model, batches)
        for _, module in packed_modules(model):
            module.backend = config.backend
        return {"tokens": tokens, "data": source, "notes": self._notes(list(devices))}

    def _quantize(
        self,
        name: str,
        block: nn.Module,
        layers: list[Layer],
        calls: list[BlockInputs],
        devices: dict[Layer, torch.device],
    ) -> None:
        space, parameters = workspace.current(), dict(block.named_parameters())
        if (tensors := space.find(name)) is None:
            solution = self.solver.solve(block, layers, calls, devices[layers[0]])
            tensors = {
                f"{x.name}/{f}": t for x, weight in solution.weights.items() for f, t in weight.tensors().items()
            }
            tensors |= {key: solution.vectors[value] for key, value in parameters.items() if value in solution.vectors}
            tensors = space.spill(name, tensors)
            self.unreached += solution.unreached
            self.idle_experts += solution.idle_experts
        for key in parameters.keys() & tensors.keys():
            parameters[key].data = tensors[key].to(parameters[key].device)
        for layer in layers:
            own = {key.rpartition("/")[2]: t for key, t in tensors.items() if key.startswith(f"{layer.name}/")}
            scheme = self.selection.schemes[layer.name]
            if scheme.activations == "static" and "input_scale" not in own:
                scheme = scheme._replace(activations="dynamic")
            weight = QuantizedWeight(**own, scheme=scheme, in_features=layer.shape[-1])
            # Later blocks see this one's output, so it runs on the one backend that every machine has.
            make_packed(layer.slot, weight.to(devices[layer]), weight.scales.dtype, "reference")

    def _notes(self, layers: list[Layer]) -> list[str]:
        notes = []
        moved = [x.name for x in layers if x.slot.holder and x.slot.holder.scheme != self.selection.schemes[x.name]]
        if moved:
            notes.append(f"These layers stay dynamic, as one static scale does not serve them: {format_names(moved)}.")
        if self.unreached:
            notes.append(
                f"No calibration sample reached these layers, so they are uncalibrated: {format_names(self.unreached)}."
            )
        if self.idle_experts:
            notes.append(
                f"{self.idle_experts} experts were chosen by no token, and are calibrated on other experts' tokens."
            )
        for note in notes:
            warn(note)
        if self.left_over:
            notes.append("Only part of the data was needed; calib_size sets how much is used.")
        return notes


@contextlib.contextmanager
def _without_hub_kernels(model: PreTrainedModel) -> Iterator[None]:
    """On a GPU, newer transformers swaps some in. They may use TF32 whatever the setting, or have no gradient."""
    if hasattr(model, "reset_kernels") and model.use_kernels and input_device(model).type != "cpu":
        mode = model.kernels_mode
        model.reset_kernels()
        yield
        model.set_use_kernels(True, mode=mode)
    else:
        yield
