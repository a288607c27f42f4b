"""Hands a checkpoint's tensors to the job, as transformers reads them."""

import contextlib
import functools
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps

from hf_quant_kernels import QuantizedWeight

from ...checkpoints.examination import examine_files
from ...checkpoints.files import Files
from ...checkpoints.inventory import Carried
from ...config import ExtConfig
from ...finetune import history
from ...formats import OUR_KEY, CheckpointError, reader_for
from ...model.naming import StoredNames
from ...model.structure import wanted_dtypes
from ...nn import ExpandingWeight, expanded
from ...quantization.float_store import FloatStore
from ...quantization.job import QuantizationJob, placeholder
from ...quantization.source import QuantizedSource
from ...utils import compat, workspace
from ...utils.devices import CPU, accelerators_in, placed_on
from ...utils.messages import warn
from .interception import Interceptor
from .offloading import DeferredOffloading, is_offloading


class QuantizingLoad(ConversionOps):
    def __init__(self, model: PreTrainedModel, config: ExtConfig, paths: list[str], transforms: list[Any]) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("A model cannot be quantized while it is sharded. Quantize and save it, then load that.")
        stored = config.source and config.source.stored
        if stored and not paths:
            raise CheckpointError("A quantized model loads from a saved checkpoint's files, not from a state dict.")
        self._found = found = examine_files(model, Files(paths, compat.given_state_dict()), transforms, stored)
        self.transforms, self.carried = transforms, Carried()
        if found.files.headers:
            found.inventory.check_complete()
            self.carried = found.inventory.carried(stored)
        # A model may list several transforms for the layouts that it reads. Examining has used this checkpoint's.
        names = StoredNames([transform for transform in transforms if transform.was_used() or not paths])
        floats = FloatStore(found.files if paths else None, found.locator)
        source = self._open_source(model, config.source) if config.source else None
        if found.cache_scales and not config.kv_cache_quant_targets:
            warn("The source's key-value cache scales are left out. kv_cache_quant_targets finds new ones.")
        self.job = QuantizationJob(model, config, names, floats, compat.download_arguments(), source, self.carried)
        self._device_map: dict[str, Any] = {}
        self._offloading: DeferredOffloading | None = None
        self._error: Exception | None = None

    def _open_source(self, model: PreTrainedModel, config: ExtConfig) -> QuantizedSource:
        assert config.stored is not None
        found, self._reader = self._found, reader_for(config.stored)
        self._entries, self._dtypes = {entry.key: entry for entry in found.entries}, wanted_dtypes(model)
        targets = {found.locator.renamed(key): entry.key for entry in found.entries for key in entry.tensors}
        self.transforms = [Interceptor(targets, self._fill), *self.transforms]
        # A module of experts may read its two weights in turn, an expert at a time.
        self._read = functools.lru_cache(2)(self._decode)
        schemes = {entry.key: entry.scheme for entry in found.entries}
        is_folded = history.is_folded(config, config.stored.get(OUR_KEY, {}))
        return QuantizedSource(config.stored["quant_method"], schemes, is_folded)

    def _decode(self, key: str) -> QuantizedWeight:
        entry = self._entries[key]
        weight = entry.decode(self._reader, {name: self._found.files.mapped(name) for name in entry.tensors})
        return weight.map(lambda tensor: tensor.to(entry.scale_dtype) if tensor.is_floating_point() else tensor)

    def _fill(self, key: str, _: Any) -> dict[str, Tensor]:
        """A quantized weight is read from its file again whenever it is needed, so transformers reads nothing."""
        entry, dtype, device = self._entries[key], self._dtypes[key], placed_on(self._device_map, key) or CPU
        like, is_transposed = (
            self._found.locator.state[key].to(dtype),
            bool(entry.layer and entry.layer.slot.transposed),
        )
        weight = ExpandingWeight(functools.partial(self._read, key), entry.scheme, like, CPU, is_transposed)
        biases = entry.stacked_biases({name: self._found.files.mapped(name) for name in entry.biases})
        filled = {name: bias.to(device, dtype) for name, bias in biases.items()}
        if key in self.job.streamed:
            return filled | self._take(key, weight, device)
        return filled | {key: workspace.current().spill(f"float.{key}", {"": expanded(weight)})[""].to(device)}

    def plan(self, device_map: dict[str, Any]) -> None:
        if self._offloading is not None:
            return
        self._device_map, space, gpus = device_map, workspace.current(), accelerators_in(device_map)
        if is_offloading(device_map) and self.job.cannot_offload(device_map):
            self._offloading = DeferredOffloading(device_map)
        elif space.is_on_disk and gpus and not all(space.ranks.gather(self.job.fits_on(gpus[0]))):
            self._offloading = DeferredOffloading(device_map, stays=True)  # the command only saves the model
        with self._holding_results():
            self.job.plan(device_map, gpus[0] if gpus and self._offloading else None)

    def _holding_results(self) -> contextlib.AbstractContextManager[None]:
        return self._offloading.holding_results() if self._offloading else contextlib.nullcontext()

    def _take(self, key: str, tensor: Tensor, device: Any) -> dict[str, Tensor]:
        if self._error is None:
            try:
                with self._holding_results():
                    return self.job.take(self.job.streamed[key], tensor, device)
            except Exception as error:  # transformers would log it, go on, and raise one that names no cause
                self._error = error
        return {key: placeholder(tensor, device)}

    def convert(self, input_dict: dict[str, Any], missing_keys: set[str] | None = None, **_: Any) -> dict[str, Any]:
        converted = {}
        for key, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            if key not in self.job.streamed:
                converted[key] = tensor
                continue
            converted |= self._take(key, tensor, tensor.device)
            if missing_keys is not None:
                missing_keys.discard(key)
        return converted

    def finish(self) -> dict[str, Any]:
        if self._error is not None:
            self.job.floats.close()
            raise self._error
        selection = self.job.selection
        for layer in (x for x in selection.chosen() if x.slot.holder is None and x not in self.job.floats):
            weight = getattr(*layer.slot)
            if not (weight.is_meta or getattr(weight, compat.IS_INITIALIZED, False)):
                if layer.is_experts:
                    raise ValueError(f"The checkpoint has no weights for {layer.name}")
                selection.skip(layer, "newly initialized")
        if not selection.schemes:
            raise ValueError("Nothing was quantized: the checkpoint has no weights for the chosen layers.")
        with self._holding_results():
            facts = self.job.finish()
        if self._offloading is not None:
            self._offloading.dispatch(self.job.model)
        return facts
