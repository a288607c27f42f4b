"""Selects a module's layers, plans the memory, solves each weight, and packs it."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from hf_quant_kernels import QuantizedWeight

from ..algorithms.solve import check_finite, each_matrix, solve
from ..calibration.activations.outliers import spare_outliers
from ..calibration.effort import effort_of
from ..calibration.engine import Calibration
from ..calibration.solve import head as calibrated_head
from ..checkpoints import gate
from ..checkpoints.card.compatibility import warn_of_serving
from ..config import ExtConfig
from ..model.backends import check_backends, check_named_backend
from ..model.embeddings import share_or_untie, share_own_embedding
from ..model.naming import StoredNames
from ..model.structure import Layer, shared_absmax, tied_weights
from ..nn import Packed, float_weight, make_packed, packed_modules
from ..utils import workspace
from ..utils.devices import ieee_float32, placed_on
from ..utils.errors import CalibrationPrevented, CannotCalibrate, UncalibratedWarning
from ..utils.memory import is_out_of_memory
from ..utils.messages import cause, warn, with_layer_name
from .dequantize import check_not_on_a_grid
from .float_store import FloatStore
from .memory_plan import MemoryPlan, offloaded
from .selection import select


def quantize_module(module: nn.Module, config: ExtConfig, **options: Any) -> dict[str, Any]:
    """Quantizes weights that are in place. It takes the options of `QuantizationJob`, and returns as `finish` does."""
    job = QuantizationJob(module, config, **options)
    devices = {key: tensor.device for key, tensor in module.state_dict().items()}
    job.plan(devices if len(set(devices.values())) > 1 else {"": next(iter(devices.values()))})
    return job.finish()


class QuantizationJob:
    """Call `plan` and then `finish`. Between them, a loader that starts from an empty model calls `take`."""

    def __init__(
        self,
        model: nn.Module,
        config: ExtConfig,
        names: StoredNames | None = None,
        floats: FloatStore | None = None,
        download: dict[str, Any] | None = None,
    ) -> None:
        """
        Args:
            names: What its checkpoint calls its layers, as patterns may use those names too.
            floats: Where the weights that `take` cannot solve yet are held.
            download: The arguments of `from_pretrained` that find its tokenizer.
        """
        self.model, self.config, self.recipe, self.download = model, config, config.recipe(), download or {}
        self.floats = FloatStore() if floats is None else floats
        self.selection = selection = select(model, config, names or StoredNames([]))
        check_not_on_a_grid(model, selection)
        check_named_backend(config.backend, selection)
        if config.may_be_served:
            warn_of_serving(selection.layers, selection.schemes)
        if config.fold_scales and not (config.calibrates and self.recipe.scaling):
            warn("fold_scales=True has no effect, because these settings find no channel scales.")
        # Whether a head is really tied is known only after loading, and so is what shares an embedding.
        late = [selection.embedding, *(x for x in [selection.head] if x and x.key in tied_weights(model))]
        self.streamed = {layer.key: layer for layer in selection.chosen() if layer not in late}
        self._shares_scales = any(scheme.shared_rows is None for scheme in selection.schemes.values())
        self._is_head_offloaded = False
        self._record: dict[str, Any] = {}
        effort = effort_of(config, selection.chosen())
        self.memory = MemoryPlan(
            model,
            selection,
            list(self.streamed.values()),
            defers=config.needs_data or self._shares_scales,
            effort=effort if config.needs_data else None,
        )
        self.calibration: Calibration | None = None
        try:
            if config.calibrates:
                self.calibration = Calibration(model, config, selection, effort, self.download)
        except CannotCalibrate as reason:
            self._do_without_data(reason)

    def _do_without_data(self, why: CannotCalibrate) -> None:
        if self.config.needs_data:
            raise ValueError(f"This config needs calibration, and {why}.") from why
        self.calibration, self._record["uncalibrated"] = None, why.reason
        if isinstance(why, CalibrationPrevented):
            loss = 'Without it, as with effort="fast", a model loses about twice as much'
            warnings.warn(f"Calibration stopped: {why}. {loss}.", UncalibratedWarning, stacklevel=2)
        elif self.config.effort == "best" or self.config.fold_scales:
            asked = 'effort="best"' if self.config.effort == "best" else "fold_scales=True"
            warn(f"{asked} has no effect, because {why}.")

    def plan(self, device_map: dict[str, Any]) -> None:
        """Fits the work to the devices that the weights will be on, or raises."""
        head = self.selection.head
        self.memory.check(device_map)
        self._is_head_offloaded = head is not None and placed_on(device_map, head.key) is None
        if self.calibration is not None and not self.config.needs_data:
            try:
                effort = self.memory.add_calibration(device_map, self.calibration.effort)
                if effort != self.calibration.effort:
                    self.calibration = Calibration(self.model, self.config, self.selection, effort, self.download)
            except CannotCalibrate as reason:
                self._do_without_data(reason)
        self.floats.resident_on = self.memory.devices_that_hold_floats(device_map)

    @property
    def _solves_head_last(self) -> bool:
        """Calibration then runs the model with its float head."""
        return self.calibration is not None and self.config.effort != "fast" and not self._is_head_offloaded

    def take(self, layer: Layer, tensor: Tensor) -> dict[str, Tensor]:
        """For one of the `streamed` layers, as its float weight is read. Returns the tensors to load in its place."""
        if tensor.shape != (shape := getattr(*layer.slot).shape):
            raise ValueError(f"{layer.key} is {list(tensor.shape)} in the checkpoint and {list(shape)} in the model")
        with with_layer_name(layer.name):
            check_finite(tensor)
        if layer is self.selection.head:
            if self._solves_head_last:
                return {layer.key: tensor}
        elif self.calibration is not None or self._shares_scales:
            self.floats.add(layer, tensor)
            # It keeps the dtype, the device and the rank, since a model's initializer may read the shape.
            return {layer.key: tensor.new_empty((0,) * tensor.dim())}
        weight = self._solve(layer, tensor.mT if layer.slot.transposed else tensor)
        vars(self._pack(layer, weight.to("meta")))["loading"] = True  # the loader may offload the tensors
        return layer.named_tensors(weight)

    def finish(self) -> dict[str, Any]:
        """Quantizes what is left. Returns what a checkpoint records of the work."""
        is_partial = workspace.current().is_partial  # other ranks' layers then hold whatever was in memory
        try:
            devices = self._gather_floats()
            if not is_partial:
                gate.check_finite(self.model)  # now, and not when the work is done
            self._quantize(devices)
        finally:
            self.floats.close()
        if not is_partial:
            check_backends(self.model)
            if not (self._record.get("calibration", {}).get("folded") or self.config.needs_data):
                spare_outliers(self.model, self.download)
        return self._record | {"kept": self.selection.skips_by_reason()}

    def _gather_floats(self) -> dict[Layer, torch.device]:
        """Puts the float weights back into their layers. Returns the device of each that is still to be packed."""
        devices = {x: float_weight(x.slot).device for x in self.selection.chosen() if x.slot.holder is None}
        for layer, device in devices.items():
            if device.type == "meta":
                raise offloaded("Calibration, per-tensor scales and a tied head", layer.name)
            if layer in self.floats:
                layer.slot.module._parameters[layer.slot.attribute] = nn.Parameter(self.floats.pop(layer), False)
        return devices

    def _quantize(self, devices: dict[Layer, torch.device]) -> None:
        head, embedding = self.selection.head, self.selection.embedding
        if head in devices and head.key in self.streamed and not self._solves_head_last:
            self._solve_and_pack(head, devices.pop(head))  # as `take` would have
        if embedding in devices:
            self._solve_and_pack(embedding, devices.pop(embedding))
            share_own_embedding(self.model, embedding)
        body = {layer: device for layer, device in devices.items() if layer is not head}
        if self.calibration is not None and (body or self.config.needs_data):
            self._calibrate(self.calibration, body)
        rest = [layer for layer in body if layer.slot.holder is None]
        absmax = shared_absmax(rest, self.selection.schemes)
        # Layers that are packed as they load count in the loader's own bar.
        for layer in logging.tqdm(rest, desc="Quantizing", unit="layer") if rest else ():
            self._solve_and_pack(layer, body[layer], absmax.get(layer))
        if head in devices:
            weight = head.slot.module.weight
            self._solve_and_pack(head, devices[head])
            share_or_untie(self.model, head, weight)

    def _calibrate(self, calibration: Calibration, devices: dict[Layer, torch.device]) -> None:
        try:
            self._record["calibration"] = calibration.run(devices, self._pack)
        except CannotCalibrate as reason:
            self._do_without_data(reason)
        except Exception as error:  # a model's own code may fail in any way, and the user did not ask to run it
            if self.config.needs_data or isinstance(error, OSError):
                raise
            done = f"after {sum(x.slot.holder is not None for x in devices)} of {len(devices)} layers were calibrated"
            what = "memory ran out" if is_out_of_memory(error) else "it failed"
            self._do_without_data(CalibrationPrevented(f"{what} {done}", cause(error)))
        for _, module in packed_modules(self.model):
            module.backend = self.config.backend

    def _solve(self, layer: Layer, dense: Tensor, absmax: float | None = None) -> QuantizedWeight:
        """`dense` [N, K] or [E, N, K] by itself, unless the workspace has the result or another rank makes it."""
        scheme, space = self.selection.schemes[layer.name], workspace.current()
        empty = QuantizedWeight.empty(layer.shape, scheme, dense.dtype, dense.device)
        if (found := space.find(layer.name)) is None and space.owns(layer.name):
            with with_layer_name(layer.name):
                if layer.is_embedding:
                    weight = solve(dense, scheme, dense.dtype)
                elif layer is self.selection.head and self.calibration and (inputs := self.calibration.head_inputs):
                    with ieee_float32():
                        weight = calibrated_head.solve(self.recipe.calibrated_solver, inputs, dense, scheme)
                else:
                    weight = each_matrix(self.recipe.solver.solve, dense, scheme, dense.dtype, absmax)
            found = space.spill(layer.name, weight.tensors())
        return empty.replace(**found or {}).to(dense.device)

    def _solve_and_pack(self, layer: Layer, device: torch.device, absmax: float | None = None) -> None:
        self._pack(layer, self._solve(layer, float_weight(layer.slot).to(device), absmax))

    def _pack(self, layer: Layer, weight: QuantizedWeight) -> Packed:
        return make_packed(layer.slot, weight, float_weight(layer.slot).dtype, self.config.backend)
