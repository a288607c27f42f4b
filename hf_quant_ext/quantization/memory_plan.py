"""How much memory quantizing needs beside the finished model, and whether a `device_map` can work."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import nn

from hf_quant_kernels import QuantizedWeight

from ..algorithms.solve import LARGE_CHUNK
from ..calibration.effort import Effort
from ..calibration.solve.experts import batch_size
from ..data.samples import BATCH_TOKENS, DEFAULT_TOKENS
from ..model.backends import check_schemes
from ..model.selection import Selection
from ..model.structure import Layer, by_block, fused_sets, tied_weights
from ..nn import float_weight
from ..utils import workspace
from ..utils.devices import CPU, accelerators_in, as_device, free_memory, placed_on
from ..utils.errors import CalibrationPrevented, CannotCalibrate
from ..utils.messages import size, warn

# The solver's float32 temporaries for each weight of a chunk, and the float32 copies of a batch's widest activation.
_TEMPORARIES, _ACTIVATIONS = 8, 6


def _solver_bytes(layer: Layer) -> int:
    return 4 * _TEMPORARIES * min(layer.shape[-2] * layer.shape[-1], LARGE_CHUNK)


class MemoryPlan:
    """Made on the empty model. The sizes are estimates, from above unless they say otherwise."""

    def __init__(
        self, model: nn.Module, selection: Selection, layers: list[Layer], defers: bool, effort: Effort | None
    ) -> None:
        """`layers` are quantized as they arrive or, if the job `defers`, afterwards. `effort` is calibration's."""
        self.model, self.selection, self.defers, self.effort = model, selection, defers, effort
        self.packed = {
            x: QuantizedWeight.empty(x.shape, selection.schemes[x.name], float_weight(x.slot).dtype).nbytes
            for x in layers
        }
        self.blocks = by_block(model, (layer for layer in layers if layer is not selection.head))
        self.work_device: torch.device | None = None  # if not the one that holds the weights
        self._offered: dict[torch.device, int] = {}  # each GPU's limit, if the map was left to transformers

    def _float_bytes(self, layer: Layer) -> int:
        return float_weight(layer.slot).nbytes

    def _to_solve(self, layer: Layer) -> int:
        # Experts arrive in pieces, which are stacked and then joined.
        arriving = self._float_bytes(layer) * (3 if layer.is_experts else 1)
        return arriving + 3 * layer.shape[-2] * layer.shape[-1] + _solver_bytes(layer)

    def _to_calibrate(self, block: nn.Module, layers: list[Layer], device: torch.device, effort: Effort) -> int:
        """The block in float32 and its Hessians stay throughout. Of the steps, the largest counts."""
        tokens = effort.builtin_tokens if effort.widest_hessian and effort.builtin_tokens else DEFAULT_TOKENS
        weights, hessians = sum(parameter.numel() for parameter in block.parameters()), 0
        trial = weights + 2 * max(layer.numel for layer in layers)
        steps = [trial, _ACTIVATIONS * min(tokens, BATCH_TOKENS) * max(max(layer.shape[-2:]) for layer in layers)]
        for same in fused_sets(layers):
            width = same[0].shape[-1]
            if same[0].is_experts:
                count, each = batch_size(same, device)
                steps.append(count * each // 4 + 3 * tokens * width)
                continue
            schemes = [self.selection.schemes[layer.name] for layer in same]
            panels = effort.panel_count(width, schemes)
            hessian = width**2 // panels
            # YAQA has a Hessian of each layer's outputs too.
            of_outputs = [layer.shape[0] ** 2 for layer in same] if effort.uses_gradients else []
            hessians += hessian + sum(of_outputs)
            factoring = (3 if any(scheme.rotation for scheme in schemes) else 2) * max([hessian, *of_outputs])
            rounding = hessian + 4 * sum(layer.numel for layer in same)
            steps += [factoring, rounding]
        return 4 * (weights + hessians + max(steps)) + max(map(_solver_bytes, layers))

    def needed(self, device: torch.device) -> int:
        needs = list(map(self._to_solve, self.selection.chosen()))
        if effort := self.effort:
            needs += [self._to_calibrate(block, layers, device, effort) for block, layers in self.blocks.items()]
        return max(needs)

    def leave_in(self, max_memory: dict[Any, int]) -> dict[Any, int]:
        """The limits that a map is worked out from, lowered until the work fits beside the weights."""
        gpus = {name: as_device(name) for name in max_memory if name not in ("cpu", "disk")}
        self._offered = {device: max_memory[name] for name, device in gpus.items() if max_memory[name]}
        spare = {name: max(0, free_memory(device) - self.needed(device)) for name, device in gpus.items()}
        return {name: min(limit, spare.get(name, limit)) for name, limit in max_memory.items()}

    def _finished_bytes(self, device_map: dict[str, Any]) -> Counter[torch.device | None]:
        packed = {layer.key: count for layer, count in self.packed.items()}
        sizes: Counter[torch.device | None] = Counter()
        ties = tied_weights(self.model)
        for key, parameter in self.model.named_parameters():
            if key not in ties:
                sizes[placed_on(device_map, key)] += packed.get(key, parameter.nbytes)
        return sizes

    def check(self, device_map: dict[str, Any]) -> None:
        """Refuses a map that would fail only after the weights were read."""
        check_schemes({layer.key: self.selection.schemes[layer.name] for layer in self.selection.chosen()}, device_map)
        if self.effort and (self.work_device or accelerators_in(device_map)):
            self._check_blocks(device_map)
        if self._offered and not (self.work_device or accelerators_in(device_map)):
            gpu = next(iter(self._offered))
            warn(
                f"The model stays on the CPU: {gpu} has {size(free_memory(gpu))} free, and quantizing there takes "
                f"about {size(self.needed(gpu))} beside the weights. Once it is saved, it loads without that."
            )

    def _check_blocks(self, device_map: dict[str, Any]) -> None:
        if split := self._split_block(device_map):
            raise ValueError(f"Calibration needs each block on one device, and this device_map splits {split}.")
        finished = self._finished_bytes(device_map)
        for layers in self.blocks.values():
            device = self.work_device or placed_on(device_map, layers[0].key)
            assert device is not None
            # From below: the model, and one block in float32. Apple's GPU can swap.
            least = finished[device] + 4 * sum(layer.numel for layer in layers)
            if device.type != "mps" and least > free_memory(device):
                raise ValueError(
                    f"{device} has {size(free_memory(device))} free. The model takes {size(finished[device])}, and "
                    f'calibration about {size(self.needed(device))} more. Use more GPUs, or device_map="cpu".'
                )

    def add_calibration(self, device_map: dict[str, Any], effort: Effort) -> Effort:
        """Plans for calibration too, in a map that was made without room for it. Returns the most effort that fits.

        Raises:
            CalibrationPrevented: If none does.
        """
        for self.effort in (effort, *effort.reduced()):
            if (shortage := self._shortage(device_map)) is None:
                self.defers = True
                return self.effort
        self.effort = None
        assert shortage is not None
        raise shortage

    def _shortage(self, device_map: dict[str, Any]) -> CannotCalibrate | None:
        finished = self._finished_bytes(device_map)
        if split := self._split_block(device_map):
            return CalibrationPrevented(f"the device_map splits {split}")
        space = workspace.current()
        needs = {device: held + self.needed(device) for device, held in finished.items() if device is not None}
        if CPU in needs:  # where what stays in floating point is mapped from its file
            working = 0 if self.work_device else self.needed(CPU) * space.ranks.on_this_machine
            needs[CPU] = working + (0 if space.is_on_disk else sum(self.packed.values()))
        if self.work_device is not None:
            needs[self.work_device] = self.needed(self.work_device)
        for device, needed in needs.items():
            if needed > (free := free_memory(device)):
                amounts = f"{device} has {size(free)} free, and calibration needs {size(needed)}"
                return CalibrationPrevented("too little memory was free", amounts)
        return None

    def fits_on(self, device: torch.device, effort: Effort | None) -> bool:
        """Whether the finished model does, beside the work."""
        trial = copy.copy(self)
        trial.effort = effort
        return self._finished_bytes({"": device})[device] + trial.needed(device) <= free_memory(device)

    def _split_block(self, device_map: dict[str, Any]) -> str | None:
        names = {module: name for name, module in self.model.named_modules()}
        for block in self.blocks:
            if len({placed_on(device_map, key) for key, _ in block.named_parameters(names[block])}) > 1:
                return names[block]
        return None

    def devices_that_hold_floats(self, device_map: dict[str, Any]) -> set[torch.device]:
        """Those on which the float weights can wait, with room left for the work."""
        if not self.defers:
            return set()
        sizes = self._finished_bytes(device_map)
        for layer in self.packed:
            sizes[placed_on(device_map, layer.key)] += self._float_bytes(layer)
        # With several GPUs, transformers has replaced the user's limits by even shares of the model.
        limits = self._offered if len(self._offered) == 1 else {}
        return {
            device
            for device in accelerators_in(device_map) or [CPU]
            if sizes[device] + self.needed(device) <= min(free_memory(device), limits.get(device, 1 << 62))
        }
