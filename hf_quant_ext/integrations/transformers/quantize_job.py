"""Quantizes a float checkpoint as transformers reads it, one tensor at a time."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, dot_natural_key
from transformers.utils import logging

from hf_quant_kernels import BackendError, QuantizedWeight
from hf_quant_kernels.dispatch import KERNELS

from ...algorithms.solve import check_finite, each_matrix, solve
from ...calibration import head as calibrated_head
from ...calibration.effort import effort_of
from ...calibration.engine import Calibration
from ...calibration.fallback import CalibrationPrevented, CannotCalibrate, UncalibratedWarning
from ...calibration.outliers import damaged_by_rounded_inputs, give_float_inputs
from ...checkpoints import gate
from ...checkpoints.compatibility import warn_of_serving
from ...checkpoints.files import Files
from ...checkpoints.inventory import Carried, Inventory
from ...checkpoints.origin import source_subfolder
from ...checkpoints.reading import Locator
from ...checkpoints.writing import tie_flags
from ...config import ExtConfig
from ...config.selection import Selection, by_reason, select
from ...formats.section import DEQUANTIZED
from ...model.backends import check_backends
from ...model.naming import StoredNames
from ...model.structure import Layer, shared_absmax
from ...nn import float_weight, make_packed, packed_modules
from ...utils import compat, workspace
from ...utils.devices import ieee_float32, placed_on
from ...utils.memory import is_out_of_memory
from ...utils.messages import cause, format_names, warn, with_layer_name
from .load_job import named_tensors
from .placement import account_for, share_own_embedding, share_with_embeddings
from .room import Room, offloaded
from .waiting import Waiting


class QuantizeJob(ConversionOps):
    """Calibrated and per-tensor methods must see many layers at once. Their float weights wait until all are read."""

    def __init__(self, model: PreTrainedModel, config: ExtConfig, paths: list[str] | None, device_map: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("A model cannot be quantized while it is sharded. Quantize and save it, then load that.")
        self.model, self.config, self.device_map = model, config, device_map
        self.paths, self.carried, self.recipe = paths or [], Carried(), config.recipe()
        self.selection = Selection([])
        self.download = compat.download_arguments() or {"subfolder": source_subfolder(model.config)}
        self.pending: dict[str, Layer] = {}  # by the key of the float weight
        self.waiting = Waiting()
        self.room: Room | None = None
        self.calibrates = self.head_is_offloaded = False
        self.facts: dict[str, Any] = {}
        self.calibration: Calibration | None = None
        self.error: Exception | None = None

    def begin(self, transforms: list[Any]) -> list[Any]:
        config = self.config
        files, locator = Files(self.paths), Locator(self.model, transforms)
        source = files if self.paths else Files((), compat.given_state_dict())
        if self.paths or source.headers:
            self.carried = account_for(Inventory(self.model, source, locator)).carried()
        self.selection = selection = select(self.model, config, StoredNames(self._used(transforms, files, locator)))
        self._check_is_not_on_a_grid()
        if config.may_be_served:
            warn_of_serving(selection.layers, selection.schemes)
        self._check_backend()
        # Whether a head is really tied is known only after loading, and so is what shares an embedding.
        late = [x for x in (selection.head,) if x and x.key in self.model.all_tied_weights_keys] + [selection.embedding]
        self.pending = {x.key: x for x in selection.chosen() if x not in late}
        self.calibrates = config.calibrates
        if config.fold_scales and not (self.calibrates and self.recipe.scaling):
            warn("fold_scales=True has no effect, because these settings find no channel scales.")
        self.waiting = Waiting(files, locator) if self.defers else self.waiting
        effort = effort_of(config, selection.chosen())
        required = effort if config.needs_data else None
        self.room = Room(self.model, selection, list(self.pending.values()), self._must_defer, required)
        if self.calibrates:
            try:
                self.calibration = Calibration(self.model, config, selection, effort, self.download)
            except CannotCalibrate as reason:
                self._do_without_data(reason)
        # Only now, as a shortage is no fault in a model that could not have been calibrated anyway.
        if isinstance(self.device_map, dict):
            self.accept(self.device_map)
        elif self.device_map is None:
            self._make_room({"": "cpu"})
        return transforms

    @property
    def _must_defer(self) -> bool:
        return self.config.needs_data or any(s.shared_rows is None for s in self.selection.schemes.values())

    @property
    def defers(self) -> bool:
        return self.calibrates or self._must_defer

    def _do_without_data(self, why: CannotCalibrate) -> None:
        """For a config that calibrates only where it can."""
        self.calibrates, self.calibration, self.facts["uncalibrated"] = False, None, why.reason
        if isinstance(why, CalibrationPrevented):
            loss = 'Without it, as with effort="fast", a model loses about twice as much'
            warnings.warn(f"Calibration stopped: {why}. {loss}.", UncalibratedWarning, stacklevel=2)
        elif self.config.effort == "best" or self.config.fold_scales:
            asked = 'effort="best"' if self.config.effort == "best" else "fold_scales=True"
            warn(f"{asked} has no effect, because {why}.")

    def accept(self, device_map: dict[str, Any]) -> None:
        """Called with the final map, before any weight is read."""
        assert self.room is not None
        self.room.check(device_map)
        self.head_is_offloaded = bool(self.selection.head and placed_on(device_map, self.selection.head.key) is None)
        self._make_room(device_map)

    def _make_room(self, device_map: dict[str, Any]) -> None:
        assert self.room is not None
        if self.calibration is not None and not self.config.needs_data:
            try:
                effort = self.room.add_calibration(device_map, self.calibration.effort)
                if effort != self.calibration.effort:
                    self.calibration = Calibration(self.model, self.config, self.selection, effort, self.download)
            except CannotCalibrate as reason:
                self._do_without_data(reason)
        self.waiting.roomy = self.room.devices_that_hold_floats(device_map)

    def _used(self, transforms: list[Any], files: Files, locator: Locator) -> list[Any]:
        """Those that this checkpoint needs. A model may list several for the different layouts that it reads."""
        for key in sorted(files.headers, key=dot_natural_key):
            locator.converted(key)
        return [transform for transform in transforms if transform.was_used() or not self.paths]

    def _check_is_not_on_a_grid(self) -> None:
        """Rounding to the grid that weights lie on, or to a finer one, would silently undo a gentle fine-tune."""
        # Release 0.1.0 wrote `true`, which counts as the narrowest width.
        earlier = vars(self.model.config).pop(DEQUANTIZED, None)
        if earlier and any(scheme.bits >= earlier for scheme in self.selection.schemes.values()):
            raise ValueError(
                "These weights came from dequantize(), so a small change to them, such as a merged LoRA, would round "
                "away. Give the PEFT model to hf_quant_ext.quantize, or its adapter folder to the quantize command. "
                f"If there is no such change, or every weight was trained, remove {DEQUANTIZED} from the model's config."
            )

    def _check_backend(self) -> None:
        """A named backend that could run a layer on no device here is refused before any work is done."""
        if (kernel := next((kernel for kernel in KERNELS if kernel.name == self.config.backend), None)) is None:
            return
        devices = [torch.device(kind) for kind in (("cpu", "cuda") if torch.cuda.is_available() else ("cpu",))]
        for layer in self.selection.chosen():
            scheme, dtype = self.selection.schemes[layer.name], self.model.get_parameter(layer.key).dtype
            refusals = [kernel.refusal(scheme, layer.shape[-1], dtype, device) for device in devices]
            if all(refusals):
                raise BackendError(f"{layer.name}: the {self.config.backend} backend cannot run here: {refusals[0]}")

    def element_size(self, key: str) -> float | None:
        layer = self.pending.get(key)
        return None if layer is None or self.room is None else self.room.packed[layer] / layer.numel

    def convert(
        self, input_dict: dict[str, Any], missing_keys: set[str] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        converted = {}
        for key, value in input_dict.items():
            tensor, layer = value[0] if isinstance(value, list) else value, self.pending.get(key)
            if layer is None:
                converted[key] = tensor
                continue
            # Keeps the layer's dtype and device, and its rank, since a model's initializer may read the shape.
            converted[key] = tensor.new_empty((0,) * tensor.dim())
            try:
                if self.error is None and (packed := self._take(layer, tensor)):
                    del converted[key]
                    converted.update(packed)
                    if missing_keys is not None:
                        missing_keys.discard(key)
            except Exception as error:  # transformers would log it, go on, and raise one that names no cause
                self.error = error
        return converted

    @property
    def _head_waits(self) -> bool:
        """The model then runs with it, and it is solved last."""
        return self.calibrates and self.config.effort != "fast" and not self.head_is_offloaded

    def take_loaded(self) -> None:
        """For a model whose weights are in place. `finish` quantizes them, in the order that a load does."""
        for layer in self.selection.chosen():
            setattr(self.model.get_parameter(layer.key), compat.IS_INITIALIZED, True)
            with with_layer_name(layer.name):
                check_finite(float_weight(layer.slot))
        if (head := self.selection.head) is not None and head.key in self.pending and not self._head_waits:
            self._pack(head, float_weight(head.slot).device)

    def _take(self, layer: Layer, tensor: Tensor) -> dict[str, Tensor]:
        expected = self.model.get_parameter(layer.key).shape
        if tensor.shape != expected:
            raise ValueError(f"{layer.key} is {list(tensor.shape)} in the checkpoint and {list(expected)} in the model")
        if layer is self.selection.head and self._head_waits:
            return {layer.key: tensor}
        if self.defers and layer is not self.selection.head:
            with with_layer_name(layer.name):
                check_finite(tensor)
            self.waiting.add(layer, tensor)
            return {}
        weight = self._solve(layer, tensor.mT if layer.slot.transposed else tensor)
        holder = make_packed(layer.slot, weight.to("meta"), tensor.dtype, self.config.backend)
        vars(holder)["loading"] = True
        return named_tensors(layer, weight)

    def _solve(self, layer: Layer, dense: Tensor, absmax: float | None = None) -> QuantizedWeight:
        scheme, space = self.selection.schemes[layer.name], workspace.current()
        empty = QuantizedWeight.empty(layer.shape, scheme, dense.dtype, dense.device)
        if (found := space.find(layer.name)) is None:
            if not space.owns(layer.name):
                return empty
            with with_layer_name(layer.name):
                found = space.spill(layer.name, self._quantized(layer, dense, absmax).tensors())
        return empty.replace(**found).to(dense.device)

    def _quantized(self, layer: Layer, dense: Tensor, absmax: float | None) -> QuantizedWeight:
        scheme = self.selection.schemes[layer.name]
        if layer.is_embedding:
            return solve(dense, scheme, dense.dtype)
        if layer is self.selection.head and self.calibration and (inputs := self.calibration.head_inputs):
            with ieee_float32():
                return calibrated_head.solve(self.recipe.calibrated_solver, inputs, dense, scheme)
        return each_matrix(self.recipe.solver.solve, dense, scheme, dense.dtype, absmax)

    def finish(self) -> dict[str, Any]:
        is_partial = workspace.current().is_partial  # other ranks' layers then hold whatever was in memory
        try:
            if self.error is not None:
                raise self.error
            if not is_partial:
                gate.check_finite(self.model)  # now, and not when the work is done
            self._finish_layers()
        finally:
            self.waiting.close()
        if is_partial:
            return {}
        check_backends(self.model)
        if not self.facts.get("calibration", {}).get("folded") and not self.config.needs_data:
            self._spare_outliers()
        return self.facts | {"kept": by_reason(self.selection.reasons)}

    def _spare_outliers(self) -> None:
        try:
            damaged = damaged_by_rounded_inputs(self.model, self.download)
        except Exception as error:  # a model's own code may fail in any way, and the user did not ask to run it
            warn(f"What int8 activations cost this model is not known, as it did not run on text ({cause(error)}).")
            return
        if damaged:
            give_float_inputs(damaged)
            names = format_names(layer.name for layer in damaged)
            warn(
                f"int8 inputs would damage these layers, so they keep 16-bit ones: {names}. "
                'With calibration_data="builtin", SmoothQuant moves their outliers into the weights.'
            )

    def _finish_layers(self) -> None:
        selection, devices = self.selection, {}
        for layer in selection.chosen():
            if layer.slot.holder is not None:
                continue
            parameter = self.model.get_parameter(layer.key)
            if parameter.is_meta:
                raise offloaded("Calibration, per-tensor scales and a tied head", layer.name)
            if layer not in self.waiting and not getattr(parameter, compat.IS_INITIALIZED, False):
                if layer.is_experts:
                    raise ValueError(f"The checkpoint has no weights for {layer.name}")
                selection.skip(layer, "newly initialized")
                continue
            devices[layer] = parameter.device
            if layer in self.waiting:
                layer.slot.module._parameters[layer.slot.attribute] = nn.Parameter(self.waiting.pop(layer), False)
        if not selection.schemes:
            raise ValueError("Nothing was quantized: the checkpoint has no weights for the chosen layers.")
        head = selection.head if selection.head in devices else None
        if selection.embedding is not None and selection.embedding in devices:
            self._pack(selection.embedding, devices.pop(selection.embedding))
            share_own_embedding(self.model, selection.embedding)
        devices = {layer: device for layer, device in devices.items() if layer is not head}
        if self.calibration is not None and (devices or self.config.needs_data):
            self._calibrate(self.calibration, devices)
        rest = [layer for layer in devices if layer.slot.holder is None]
        absmax = shared_absmax(rest, selection.schemes)
        # Layers that are packed as they load count in transformers' own bar.
        for layer in logging.tqdm(rest, desc="Quantizing", unit="layer") if rest else ():
            self._pack(layer, devices[layer], absmax.get(layer))
        if head is not None:
            self._pack_head(head)

    def _calibrate(self, calibration: Calibration, devices: dict[Layer, torch.device]) -> None:
        try:
            self.facts["calibration"] = calibration.run(devices)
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

    def _pack(self, layer: Layer, device: torch.device, absmax: float | None = None) -> None:
        dense = float_weight(layer.slot).to(device)
        make_packed(layer.slot, self._solve(layer, dense, absmax), dense.dtype, self.config.backend)

    def _pack_head(self, head: Layer) -> None:
        weight = head.slot.module.weight
        self._pack(head, weight.device)
        self.model.all_tied_weights_keys.pop(head.key, None)
        tied = any(module._parameters.get("weight") is weight for module in self.model.modules())
        if tied and not share_with_embeddings(self.model, weight):
            for config in tie_flags(self.model.config):
                config.tie_word_embeddings = False
