"""The calibration of a whole model, for every method."""

import contextlib
from collections.abc import Callable, Iterator
from logging import getLogger
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import logging

from hf_quant_kernels import QuantizedWeight

from ..algorithms.allocation import Sensitivity
from ..algorithms.recipe import InputStatistics
from ..config import ExtConfig
from ..data import samples
from ..data.preprocessing import Preprocessing
from ..model.selection import Selection
from ..model.structure import Layer, by_block
from ..nn import Packed
from ..utils import workspace
from ..utils.devices import ieee_float32, input_device
from ..utils.errors import CannotCalibrate
from ..utils.messages import format_names, size, warn, with_layer_name
from .activations import fp4, kv_cache
from .calibration_set import CalibrationSet
from .capture.block_inputs import BlockInputs, iter_block_inputs
from .capture.runner import suits_c_kernels
from .capture.streaming import Streaming
from .capture.upcast import Float32Matmuls
from .effort import Effort, estimated_seconds
from .solve import gradients, head, sensitivity
from .solve.blocks import BlockSolver

_log = getLogger("hf_quant_ext")
_SENSITIVITIES = "sensitivities"

# Puts a solved weight into its layer.
Pack = Callable[[Layer, QuantizedWeight], Packed]


class Calibration:
    def __init__(
        self, model: nn.Module, config: ExtConfig, selection: Selection, effort: Effort, download: dict[str, Any]
    ) -> None:
        """Made before the weights load, so that data that does not suit the model costs no time."""
        if not isinstance(model, PreTrainedModel):
            raise CannotCalibrate(f"{type(model).__name__} is no transformers model, so its inputs are not known")
        self.model, self.config, self.selection = model, config, selection
        self.recipe, self.effort = config.recipe(), effort
        if not self.effort.folds:
            self.recipe = self.recipe._replace(scaling=None)
        if samples.rescales_weights(model):
            raise CannotCalibrate(f"{type(model).__name__} rescales its weights as it runs, unless rescale_every=0")
        if not config.needs_data:
            self._check_optional()
        is_weight_only = not any(scheme.rounds_inputs for scheme in selection.schemes.values())
        self.data = CalibrationSet(Preprocessing(model, download), config, self.effort, is_weight_only)
        self.solver = BlockSolver(selection.schemes, self.recipe, self.effort)
        self.unreached: list[str] = []
        self.idle_experts = 0
        self._own: tuple[list[samples.Batch], int] | None = None  # what `CalibrationSet.batches` gave
        self.head_inputs: InputStatistics | None = None

    def _check_optional(self) -> None:
        if self.recipe.solver.is_required:
            raise CannotCalibrate(f"its solver, {self.recipe.solver.name}, takes no data")
        if any(scheme.axis == 0 for scheme in self.selection.schemes.values()):
            raise CannotCalibrate("calibration needs axis=1")

    @contextlib.contextmanager
    def _running_floats(self, devices: dict[Layer, torch.device]) -> Iterator[Streaming]:
        """For all that runs the whole float model. The first time, it gets the batches."""
        model, layers = self.model, [layer for layer in devices if layer not in self.selection.tables]
        upcasts = self.effort.compensates_errors and any(device.type == "cpu" for device in devices.values())
        with (
            ieee_float32(),
            _without_hub_kernels(model),
            Streaming(by_block(model, layers), devices) as streaming,
            Float32Matmuls() if upcasts else contextlib.nullcontext(),
        ):
            if self._own is None:
                if not self.config.needs_data:
                    self.data.try_text()
                self._announce({layer: devices[layer] for layer in layers})
                if streaming.bytes and self.data.writes:
                    warn(
                        f"{size(streaming.bytes)} of float weights do not fit on the GPU, and are copied there for "
                        "each token that the model writes to calibrate on. A file of text as calibration_data is much "
                        "quicker."
                    )
                self._own = self.data.batches()
            yield streaming

    @property
    def _batches(self) -> list[samples.Batch]:
        """This rank's."""
        assert self._own is not None
        return self._own[0]

    def sensitivities(self, layers: list[Layer], devices: dict[Layer, torch.device]) -> dict[Layer, Sensitivity]:
        """A run that resumes takes the earlier ones, since its finished layers have the widths that those gave."""
        space = workspace.current()
        if (found := space.find(_SENSITIVITIES)) is None:
            with self._running_floats(devices) as streaming, streaming.saving_for_backward(self.model):
                measured = sensitivity.measure(self.model, layers, self._batches, self.recipe, self.config.seed)
            found = space.spill(_SENSITIVITIES, measured)
        return {layer: sensitivity.read(found[layer.name], self.recipe) for layer in layers}

    def run(
        self,
        devices: dict[Layer, torch.device],
        body: dict[Layer, torch.device],
        pack: Pack,
        work_device: torch.device | None,
    ) -> dict[str, Any]:
        """Solves the layers in `devices`, and returns what to record. They are left on backends that suit calibration.

        Args:
            devices: Where each layer belongs, though its float weight may be on the CPU.
            body: Those, and any others whose float weights may be away from their devices.
            work_device: Where they are solved, if not there.
        """
        model, blocks = self.model, by_block(self.model, devices)
        with self._running_floats(body) as streaming, streaming.saving_for_backward(model):
            if self.effort.uses_gradients and self.solver.stream:
                self.solver.gradients = gradients.block_gradients(model, list(blocks), self._batches, self.config.seed)
        assert self._own is not None
        counts = workspace.ranks().gather((sum(map(samples.count_tokens, self._batches)), self._own[1]))
        mixed_in = sum(mixed for _, mixed in counts)
        tokens = sum(count for count, _ in counts) - mixed_in
        title = f"Calibrating on {tokens} tokens{' (part of the data)' if self.data.left_over else ''}"
        others = by_block(model, (layer for layer in body if layer not in devices))
        with ieee_float32(), _without_hub_kernels(model), Streaming(others, body):
            self._solve_blocks(blocks, devices, pack, title, work_device)
            if self.config.kv_cache_quant_targets:
                kv_cache.calibrate(model, self._batches)
            fp4.calibrate(model, self._batches, list(devices), self.selection.schemes)
        return {
            "tokens": tokens,
            "data": self.data.source,
            "notes": self._notes(list(devices)) + self.data.notes(mixed_in),
            "folded": self.recipe.scaling is not None,
            "algorithms": self._algorithms(),
        }

    def _solve_blocks(
        self,
        blocks: dict[nn.Module, list[Layer]],
        devices: dict[Layer, torch.device],
        pack: Pack,
        title: str,
        work_device: torch.device | None,
    ) -> None:
        """The sequential pipeline: each block is solved on what the packed blocks before it give."""
        model, last = self.model, self.selection.head if self._solves_head else None
        stops = [*blocks, *([last.slot.module] if last else [])]
        with contextlib.ExitStack() as hooks, contextlib.closing(iter_block_inputs(model, self._batches, stops)) as run:
            for block, calls in logging.tqdm(run, total=len(stops), desc=title, unit="block"):
                if layers := blocks.get(block):
                    solved = self._solve_block(block, layers, calls, work_device or devices[layers[0]])
                    for layer, weight in solved.items():
                        self._speed_up(pack(layer, weight.to(devices[layer])), hooks)
                elif last is not None:
                    with with_layer_name(last.name):
                        is_tied, device = last.key in model.all_tied_weights_keys, work_device or block.weight.device
                        self.head_inputs = head.input_statistics(calls, last.shape[1], device, is_tied)

    @property
    def _solves_head(self) -> bool:
        last = self.selection.head
        if last is None or last.slot.holder is not None:
            return False
        scheme = self.selection.schemes[last.name]
        return self.effort.compensates_errors and not scheme.activations and scheme.axis == 1

    def _algorithms(self) -> list[str]:
        names = self.recipe.algorithms(calibrated=True)
        if self.effort.uses_gradients and self.recipe.row_solver:
            names[-1] += f" with {self.recipe.row_solver.name}"
        if self.solver.stream is not None:
            names[-1] += ", with error compensation"
        return names

    def _announce(self, devices: dict[Layer, torch.device]) -> None:
        seconds = estimated_seconds(devices, self.data.expected_tokens, self.effort) / workspace.ranks().count
        if seconds > 60 and workspace.ranks().rank == 0 and self.config.effort != "fast":
            gain = "is quicker" if self.config.needs_data else "needs no calibration, and loses about twice as much"
            _log.warning(f'Calibrating will take roughly {seconds / 60:.0f} min. effort="fast" {gain}.')

    def _solve_block(
        self, block: nn.Module, layers: list[Layer], calls: list[BlockInputs], device: torch.device
    ) -> dict[Layer, QuantizedWeight]:
        """Unless the workspace has it from an earlier run. Any scales are folded into the block's norms and biases."""
        space, name, parameters = workspace.current(), f"block.{layers[0].name}", dict(block.named_parameters())
        if (tensors := space.find(name)) is None:
            solution = self.solver.solve(block, layers, calls, device)
            tensors = {
                f"{x.name}/{f}": t for x, weight in solution.weights.items() for f, t in weight.tensors().items()
            }
            tensors |= {key: solution.vectors[value] for key, value in parameters.items() if value in solution.vectors}
            tensors = space.spill(name, tensors)
            self.unreached += solution.unreached
            self.idle_experts += solution.idle_experts
        else:
            self.solver.pass_over(block, layers, calls, device)
        for key in parameters.keys() & tensors.keys():
            parameters[key].data = tensors[key].to(parameters[key].device)
        weights = {}
        for layer in layers:
            own = {key.rpartition("/")[2]: t for key, t in tensors.items() if key.startswith(f"{layer.name}/")}
            scheme = self.selection.schemes[layer.name]
            if scheme.activations == "static" and "input_scale" not in own:
                scheme = scheme._replace(activations="dynamic")
            weights[layer] = QuantizedWeight(**own, scheme=scheme, in_features=layer.shape[-1])
        return weights

    def _speed_up(self, packed: Packed, hooks: contextlib.ExitStack) -> None:
        """Later blocks see this layer's output. Many CPUs multiply 16-bit floats very slowly."""
        weight, packed.backend = packed.packed, "reference"
        if not (self.effort.compensates_errors and weight.codes.is_cpu):
            return
        if suits_c_kernels(weight, packed.dtype):
            packed.backend = "auto"
        else:
            hooks.enter_context(packed.register_forward_pre_hook(lambda _, x: (x[0].float(), *x[1:])))
            hooks.enter_context(packed.register_forward_hook(lambda m, _, out: out.to(m.dtype)))

    def _notes(self, layers: list[Layer]) -> list[str]:
        notes = []
        moved = [x.name for x in layers if x.slot.holder and x.slot.holder.scheme != self.selection.schemes[x.name]]
        if moved:
            stay = "weight-only" if self.selection.schemes[moved[0]].has_block_scales else "dynamic"
            notes.append(f"These layers stay {stay}, as one static scale does not serve them: {format_names(moved)}.")
        if self.unreached:
            notes.append(
                f"No calibration sample reached these layers, so they are uncalibrated: {format_names(self.unreached)}."
            )
        if self.idle_experts:
            notes.append(
                f"{self.idle_experts} experts were chosen by no token, and are calibrated on other experts' tokens."
            )
        if self.effort.is_reduced:
            notes.append("Little memory was free, so it used fewer tokens and narrower panels than usual.")
        if self.config.needs_data:  # otherwise they are no worse off than with no calibration
            for note in notes:
                warn(note)
        return notes


@contextlib.contextmanager
def _without_hub_kernels(model: PreTrainedModel) -> Iterator[None]:
    """On a GPU, newer transformers swaps some in. They may use TF32 whatever the setting, or have no gradient."""
    if hasattr(model, "reset_kernels") and model.use_kernels and input_device(model).type != "cpu":
        mode = model.kernels_mode
        model.reset_kernels()
        try:
            yield
        finally:
            model.set_use_kernels(True, mode=mode)
    else:
        yield
