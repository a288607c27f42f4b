"""Hands a float checkpoint's tensors to the job, as transformers reads them."""

from typing import Any

from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps

from ...checkpoints.examination import examine_files
from ...checkpoints.files import Files
from ...checkpoints.inventory import Carried
from ...config import ExtConfig
from ...model.naming import StoredNames
from ...quantization.float_store import FloatStore
from ...quantization.job import QuantizationJob
from ...utils import compat


class QuantizingLoad(ConversionOps):
    def __init__(self, model: PreTrainedModel, config: ExtConfig, paths: list[str], transforms: list[Any]) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("A model cannot be quantized while it is sharded. Quantize and save it, then load that.")
        found = examine_files(model, Files(paths, compat.given_state_dict()), transforms, None)
        self.transforms, self.carried = transforms, Carried()
        if found.files.headers:
            found.inventory.check_complete()
            self.carried = found.inventory.carried()
        # A model may list several transforms for the layouts that it reads. Examining has used this checkpoint's.
        names = StoredNames([transform for transform in transforms if transform.was_used() or not paths])
        floats = FloatStore(found.files if paths else None, found.locator)
        self.job = QuantizationJob(model, config, names, floats, compat.download_arguments())
        self.plan = self.job.plan
        self._error: Exception | None = None

    def convert(self, input_dict: dict[str, Any], missing_keys: set[str] | None = None, **_: Any) -> dict[str, Any]:
        converted = {}
        for key, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            if (layer := self.job.streamed.get(key)) is None:
                converted[key] = tensor
                continue
            if self._error is None:
                try:
                    converted |= self.job.take(layer, tensor)
                except Exception as error:  # transformers would log it, go on, and raise one that names no cause
                    self._error = error
            if self._error is not None:
                converted[key] = tensor.new_empty((0,) * tensor.dim())
            elif missing_keys is not None:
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
        return self.job.finish()
