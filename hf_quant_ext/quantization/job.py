"""Selects a module's layers, plans the memory, solves each weight, and packs it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from hf_quant_kernels import QuantizedWeight, Scheme

from ..algorithms.solve import check_finite, each_matrix, solve
from ..calibration.activations import kv_cache
from ..calibration.activations.outliers import spare_outliers
from ..calibration.effort import Effort, effort_of
from ..calibration.engine import Calibration
from ..calibration.solve import head as calibrated_head
from ..checkpoints import gate
from ..checkpoints.card.compatibility import warn_of_serving
from ..checkpoints.inventory import Carried
from ..config import ExtConfig
from ..data.samples import Batch
from ..model.backends import check_backends, check_named_backend
from ..model.embeddings import share_or_untie, share_own_embedding
from ..model.naming import StoredNames
from ..model.structure import Layer, shared_absmax, tied_weights
from ..nn import ExpandingWeight, Packed, expanded, float_weight, make_packed, packed_modules
from ..utils import workspace
from ..utils.devices import accelerators_in, ieee_float32, placed_on
from ..utils.errors import CalibrationPrevented, CannotCalibrate, UncalibratedWarning
from ..utils.memory import is_out_of_memory
from ..utils.messages import cause, warn, with_layer_name
from .budgets import SizeBudget, budget_for, select_within
from .dequantize import check_not_on_a_grid
from .float_store import FloatStore
from .memory_plan import MemoryPlan
from .source import QuantizedSource, expand_the_rest


def quantize_module(module: nn.Module, config: ExtConfig, **options: Any) -> dict[str, Any]:
    """Quantizes weights that are in place. It takes the options of `QuantizationJob`, and returns as `finish` does."""
    job = QuantizationJob(module, config, **options)
    devices = {key: tensor.device for key, tensor in module.state_dict().items()}
    job.plan(devices if len(set(devices.values())) > 1 else {"": next(iter(devices.values()))})
    return job.finish()


def placeholder(weight: Tensor, device: torch.device) -> Tensor:
    """It keeps the dtype and the rank, since a model's initializer may read the shape."""
    return torch.empty((0,) * weight.dim(), dtype=weight.dtype, device=device)


class QuantizationJob:
    """Call `plan` and then `finish`. Between them, a loader that starts from an empty model calls `take`."""

    def __init__(
        self,
        model: nn.Module,
        config: ExtConfig,
        names: StoredNames | None = None,
        floats: FloatStore | None = None,
        download: dict[str, Any] | None = None,
        source: QuantizedSource | None = None,
        carried: Carried | None = None,
    ) -> None:
        """
        Args:
            names: What its checkpoint calls its layers, as patterns may use those names too.
            floats: Where the weights that `take` cannot solve yet are held.
            download: The arguments of `from_pretrained` that find its tokenizer.
            source: If some of its weights are `ExpandingWeight`s.
            carried: What will be saved beside the model, and so counts toward its size.
        """
        self.model, self.config, self.recipe, self.download = model, config, config.recipe(), download or {}
        self.floats = FloatStore() if floats is None else floats
        self.source, names = source, names or StoredNames([])
        self.selection, self.budget = select_within(model, config, names, source, carried or Carried())
        selection = self.selection
        if source is not None:
            source.check(config, selection)
        check_not_on_a_grid(model, selection)
        check_named_backend(config.backend, selection)
        if config.may_be_served:
            warn_of_serving(selection.layers, selection.schemes)
        if config.fold_scales and not (config.calibrates and self.recipe.scaling):
            warn("fold_scales=True has no effect, because these settings find no channel scales.")
        # Whether a head is really tied is known only after loading, and so is what shares an embedding.
        late = [*selection.embeddings, *(x for x in [selection.head] if x and x.key in tied_weights(model))]
        self.streamed = {layer.key: layer for layer in selection.chosen() if layer not in late}
        shares_scales = any(scheme.shared_rows is None for scheme in selection.schemes.values())
        self._defers = shares_scales or config.reads_weights_first  # with or without calibration
        self._work_device: torch.device | None = None
        self._record: dict[str, Any] = {}
        self._effort = effort = effort_of(config, selection.chosen())
        self.memory = MemoryPlan(
            model,
            selection,
            list(self.streamed.values()),
            defers=config.needs_data or self._defers,
            effort=effort if config.needs_data else None,
        )
        self._cache_batches = self._batches_for_the_cache()
        self.calibration: Calibration | None = None
        try:
            if config.calibrates:
                self.calibration = Calibration(model, config, selection, effort, self.download)
        except CannotCalibrate as reason:
            self._do_without_data(reason)

    def _batches_for_the_cache(self) -> list[Batch]:
        """What its scales are found on if calibration does not run."""
        if not self.config.kv_cache_quant_targets:
            return []
        if not isinstance(self.model, PreTrainedModel):
            raise ValueError(f"kv_cache_quant_targets needs a transformers model, not {type(self.model).__name__}")
        kv_cache.attention_modules(self.model)
        return [] if self.config.needs_data else kv_cache.built_in_batches(self.model, self.download)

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

    def cannot_offload(self, device_map: dict[str, Any]) -> bool:
        """Whether the map offloads a layer before the work is done with it."""
        if self.calibration is not None or self._defers or self._cache_batches:
            return True
        late = [layer for layer in self.selection.tables if layer.key not in self.streamed]
        return any(placed_on(device_map, layer.key) is None for layer in late)

    def fits_on(self, device: torch.device) -> bool:
        return self.memory.fits_on(device, self._effort.on_accelerator() if self.calibration else None)

    def plan(self, device_map: dict[str, Any], work_device: torch.device | None = None) -> None:
        """Fits the work to the devices that the weights will be on, or raises.

        Args:
            work_device: An accelerator that the weights visit to be solved, while the model is on the CPU.
        """
        self._work_device = self.memory.work_device = work_device
        ranks = workspace.ranks()
        self.memory.check(device_map)
        if self.calibration is not None and not self.config.needs_data:
            try:
                effort = self._effort.on_accelerator() if work_device or accelerators_in(device_map) else self._effort
                fitting = ranks.gather(tuple(self.memory.add_calibration(device_map, effort)))
                effort = min(map(Effort._make, fitting), key=lambda found: found.widest_hessian or 0)
                if effort != self.calibration.effort:
                    self.calibration = Calibration(self.model, self.config, self.selection, effort, self.download)
            except CannotCalibrate as reason:
                self._do_without_data(reason)
        roomy = self.memory.devices_that_hold_floats(device_map)
        self.floats.resident_on = roomy if all(ranks.gather(bool(roomy))) else set()

    @property
    def _solves_head_last(self) -> bool:
        """Calibration then runs the model with its float head."""
        return self.calibration is not None and self.config.effort != "fast"

    def take(self, layer: Layer, tensor: Tensor, device: torch.device) -> dict[str, Tensor]:
        """For one of the `streamed` layers, as its float weight is read. Returns the tensors to load in its place."""
        if tensor.shape != (shape := getattr(*layer.slot).shape):
            raise ValueError(f"{layer.key} is {list(tensor.shape)} in the checkpoint and {list(shape)} in the model")
        if not isinstance(tensor, ExpandingWeight):  # which is checked whenever it is read
            with with_layer_name(layer.name):
                check_finite(tensor)
        if layer is self.selection.head:
            if self._solves_head_last or self.config.reads_weights_first:
                return {layer.key: expanded(tensor, device)}
        elif self.calibration is not None or self._defers:
            self.floats.add(layer, tensor)
            return {layer.key: placeholder(tensor, device)}
        weight = self._solve(layer, tensor.mT if layer.slot.transposed else tensor, device)
        vars(self._pack(layer, weight.to("meta")))["loading"] = True  # the loader may offload the tensors
        return layer.named_tensors(weight)

    def finish(self) -> dict[str, Any]:
        """Quantizes what is left. Returns what a checkpoint records of the work."""
        is_partial = workspace.current().is_partial  # other ranks' layers then hold whatever was in memory
        try:
            devices = self._gather_floats()
            if not is_partial:
                gate.check_finite(self.model)  # now, and not when the work is done
            self._quantize(self._fit_to_weights(devices) if self.config.reads_weights_first else devices)
            expand_the_rest(self.model)
        finally:
            self.floats.close()
        if not is_partial:
            check_backends(self.model)
            if not (self._record.get("calibration", {}).get("folded") or self.config.needs_data):
                spare_outliers(self.model, self.download)
            if self._cache_batches and "calibration" not in self._record:
                kv_cache.calibrate_alone(self.model, self._cache_batches)
        if isinstance(self.budget, SizeBudget):
            self.budget.check(self.model)
        self._record |= self.source.record() if self.source else {}
        self._record |= {"stored_once": True} if self.selection.is_stored_once else {}
        return self._record | {"kept": self.selection.skips_by_reason()}

    def _gather_floats(self) -> dict[Layer, torch.device]:
        """Puts the float weights back into their layers. Returns the device of each that is still to be packed."""
        devices = {x: float_weight(x.slot).device for x in self.selection.chosen() if x.slot.holder is None}
        for layer in filter(self.floats.__contains__, devices):
            layer.slot.module._parameters[layer.slot.attribute] = nn.Parameter(self.floats.pop(layer), False)
        return devices

    def _fit_to_weights(self, devices: dict[Layer, torch.device]) -> dict[Layer, torch.device]:
        """Returns the devices of the layers that are still chosen. The others' weights go to theirs."""
        self.config.fit_to_weights(self.model, self.selection)
        self.budget = budget_for(self.config, self.selection, self.source)
        for layer in (layer for layer in devices if layer.name not in self.selection.schemes):
            weight = getattr(*layer.slot)
            weight.data = weight.data.to(devices[layer])
        return {layer: device for layer, device in devices.items() if layer.name in self.selection.schemes}

    def _quantize(self, devices: dict[Layer, torch.device]) -> None:
        head, tables = self.selection.head, self.selection.tables
        if head in devices and head.key in self.streamed and not self._solves_head_last:
            self._solve_and_pack(head, devices.pop(head))  # as `take` would have
        if self.budget is not None:
            self._calibrate(lambda calibration: self._spend(calibration, devices), devices)
        for embedding in filter(devices.__contains__, self.selection.embeddings):
            self._solve_and_pack(embedding, devices.pop(embedding))
            share_own_embedding(self.model, embedding)
        body = {layer: device for layer, device in devices.items() if layer not in tables}
        # Those that keep their codes run as floats until the others are calibrated.
        to_solve = {layer: device for layer, device in body.items() if self._kept(layer) is None}
        if to_solve or (self.config.needs_data and (not body or self.config.kv_cache_quant_targets)):
            self._calibrate(lambda calibration: self._solve_blocks(calibration, to_solve, body), to_solve)
        rest = [layer for layer in body if layer.slot.holder is None]
        absmax = shared_absmax([layer for layer in rest if layer in to_solve], self.selection.schemes)
        # Layers that are packed as they load count in the loader's own bar.
        for layer in logging.tqdm(rest, desc="Quantizing", unit="layer") if rest else ():
            self._solve_and_pack(layer, body[layer], absmax.get(layer))
        if head in devices:
            weight = head.slot.module.weight
            self._solve_and_pack(head, devices[head])
            share_or_untie(self.model, head, weight)

    def _spend(self, calibration: Calibration, devices: dict[Layer, torch.device]) -> None:
        assert self.budget is not None
        if not (free := self.budget.free()):
            return
        try:
            self.budget.spend(calibration.sensitivities(free, devices))
        except Exception as error:  # a model that has no backward pass can still be calibrated
            if self.budget.is_required or isinstance(error, OSError | CannotCalibrate):
                raise
            warn(f"The tensors have their usual types, since measuring their sensitivities failed ({cause(error)}).")

    def _solve_blocks(
        self, calibration: Calibration, to_solve: dict[Layer, torch.device], body: dict[Layer, torch.device]
    ) -> None:
        self._record["calibration"] = calibration.run(to_solve, body, self._pack, self._work_device)

    def _calibrate(self, step: Callable[[Calibration], None], devices: dict[Layer, torch.device]) -> None:
        """Takes a step of calibration, if there is any."""
        try:
            if self.calibration is not None:
                step(self.calibration)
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

    def _kept(self, layer: Layer, weight: Tensor | None = None) -> QuantizedWeight | None:
        weight = getattr(*layer.slot) if weight is None else weight
        if self.source is None or not isinstance(weight, ExpandingWeight):
            return None
        return self.source.kept(layer, weight, self.selection.schemes[layer.name], self.config)

    def _solve(self, layer: Layer, dense: Tensor, device: torch.device, absmax: float | None = None) -> QuantizedWeight:
        """`dense` [N, K] or [E, N, K] by itself, unless the workspace has the result or another rank makes it."""
        scheme, space = self.selection.schemes[layer.name], workspace.current()
        if (kept := self._kept(layer, dense)) is not None:
            # A model's dtype is read from its embedding's scales, and a size was planned with that dtype.
            if layer in self.selection.tables or self.config.max_size:
                kept = kept.map(lambda tensor: tensor.to(dense.dtype) if tensor.is_floating_point() else tensor)
            return kept.replace(**space.spill(layer.name, kept.tensors())).to(device)
        empty = QuantizedWeight.empty(layer.shape, scheme, dense.dtype, device)
        if (found := space.find(layer.name)) is None and space.owns(layer.name):
            with with_layer_name(layer.name):
                weight = self._solved(layer, expanded(dense, self._work_device or device), scheme, absmax)
            found = space.spill(layer.name, weight.tensors())
        return empty.replace(**found or {}).to(device)

    def _solved(self, layer: Layer, dense: Tensor, scheme: Scheme, absmax: float | None) -> QuantizedWeight:
        if layer.is_embedding:
            own = self.recipe.embedding_solver
            return (own.solve if own else solve)(dense, scheme, dense.dtype, None)
        if layer is self.selection.head and self.calibration and (inputs := self.calibration.head_inputs):
            with ieee_float32():
                return calibrated_head.solve(self.recipe.calibrated_solver, inputs, dense, scheme)
        return each_matrix(self.recipe.solver.solve, dense, scheme, dense.dtype, absmax)

    def _solve_and_pack(self, layer: Layer, device: torch.device, absmax: float | None = None) -> None:
        self._pack(layer, self._solve(layer, float_weight(layer.slot), device, absmax))

    def _pack(self, layer: Layer, weight: QuantizedWeight) -> Packed:
        return make_packed(layer.slot, weight, float_weight(layer.slot).dtype, self.config.backend)
