"""Our `HfQuantizer`, for every method. A load does the work of one `from_pretrained` call, and is then dropped."""

import copy
import functools
from typing import Any

import torch
from transformers import HqqConfig, PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from hf_quant_kernels.cpu import native
from hf_quant_kernels.weight import PARAMETERS

from ... import decode
from ...checkpoints import stock
from ...checkpoints.card.origin import Origin, find_origin, snapshot_of
from ...checkpoints.inventory import CARRIED, Carried
from ...checkpoints.writing import Layout, choose_layout
from ...config import ExtConfig, ImportedConfig
from ...finetune import history
from ...formats import OUR_KEY, CompressedCodec, writers
from ...nn import packed_modules
from ...quantization.dequantize import dequantize
from ...quantization.job import QuantizationJob
from ...utils import compat
from ...utils.messages import warn
from . import counting, encoding, saving
from .loading import PackedLoad
from .quantizing import QuantizingLoad
from .stock_hqq import as_our_config


class ExtQuantizer(HfQuantizer):
    format: str | None = None  # to save in, if not the config's
    requires_calibration = False  # here it would mean "can only load"
    is_trainable = is_compileable = True
    carried = Carried()

    def __init__(self, config: ExtConfig | HqqConfig, **kwargs: Any) -> None:
        compat.check()
        # A copy, so that one config can quantize several models.
        super().__init__(copy.deepcopy(config) if isinstance(config, ExtConfig) else as_our_config(config), **kwargs)
        self.pre_quantized &= self.quantization_config.source is None
        if isinstance(config, ImportedConfig) and not self.pre_quantized:
            raise ValueError(
                "This quantization_config describes another checkpoint. To quantize, pass an HqqExtConfig."
            )
        self.load: QuantizingLoad | PackedLoad | None = None
        self._arguments: tuple[PreTrainedModel, list[str], Any] | None = None  # of a load that has not begun
        self.origin = Origin()
        self.loaded_from: dict[str, Any] | None = None  # the arguments that found the float weights, without the token
        self.snapshot: dict[str, str] = {}  # the commit and subfolder of the files that were loaded
        self.facts: dict[str, Any] = {}  # saved in our key: reasons for skips, calibration, measured quality

    @property
    def _job(self) -> QuantizationJob | None:
        return self.load.job if isinstance(self.load, QuantizingLoad) else None

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        files = kwargs.get("checkpoint_files") or []
        self._arguments = model, files, kwargs.get("device_map")
        self.origin = find_origin(model.config, files, self.quantization_config.stored if self.pre_quantized else None)
        where = {name: value for name, value in compat.download_arguments().items() if value and name != "token"}
        self.snapshot = snapshot_of(files) | ({"subfolder": where["subfolder"]} if "subfolder" in where else {})
        if files and not self.pre_quantized:
            self.loaded_from = {"pretrained_model_name_or_path": model.config.name_or_path} | where | self.snapshot

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """The first point at which the stored names are known. Loading an adapter calls this again."""
        if self._arguments is None:
            return weight_conversions
        (model, files, device_map), self._arguments = self._arguments, None
        kind = PackedLoad if self.pre_quantized else QuantizingLoad
        self.load = kind(model, self.quantization_config, files, weight_conversions)
        self.validate_environment(device_map={"": "cpu"} if device_map is None else device_map)
        return self.load.transforms

    def update_device_map(self, device_map: Any) -> Any:
        return copy.copy(device_map)  # a load may change it

    def adjust_max_memory(self, max_memory: dict[Any, int]) -> dict[Any, int]:
        return max_memory if self._job is None else self._job.memory.leave_in(max_memory)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        # First called before there is a model, and again once a map such as "auto" has been worked out.
        if self.load is not None and isinstance(device_map, dict):
            self.load.plan(device_map)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return self._job is not None and param_name in self._job.streamed

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        if self._job is None or (layer := self._job.streamed.get(param_name)) is None:
            return param.element_size()
        return self._job.memory.packed[layer] / layer.numel

    def get_quantize_ops(self) -> Any:
        return self.load

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> Any:
        load, self.load = self.load, None
        if load is not None:  # None when `quantize` has done the work itself
            self.facts, self.carried = load.finish(), load.carried
        for _, module in packed_modules(model):
            vars(module).pop("loading", None)
            module.note_scales()
            for name in PARAMETERS.values():
                if name in module._parameters:
                    getattr(module, name).requires_grad_(False)
        self.quantization_config.calibration_data = self.quantization_config.source = None
        decode.install(model)
        layout = self.refresh(model)
        if not self.pre_quantized and layout.passed_over and not self.expects_own_format:
            warn(f"This model will be saved as {layout.writer.name}: {layout.passed_over}.")
        native.release_threads()
        return model

    @property
    def expects_own_format(self) -> bool:
        config = self.quantization_config
        schemes = [config.scheme({}), *map(config.scheme, config.overrides.values())]
        return any(map(CompressedCodec.scheme_refusal, schemes))

    def refresh(self, model: PreTrainedModel, to_save: bool = False) -> Layout:
        """Bring `quantization_config` up to date with the model's modules."""
        config = self.quantization_config
        layout = choose_layout(model, config.writer() if self.format is None else writers()[self.format])
        writer, contents = layout.writer, layout.contents
        section = config.section() | self.origin.saved() | self.facts
        kept = {reason: names for reason, names in section.pop("kept", {}).items() if reason != CARRIED}
        if "kept" in self.facts or self.carried.tensors:
            section["kept"] = kept | ({CARRIED: self.carried.matrices()} if self.carried.tensors else {})
        section["packed_head"] = any(matrix.role == "head" for matrix in contents.matrices)
        section["shared_embedding"] = layout.shared_embedding
        reads = functools.partial(stock.initializer_reads, model)
        if why := contents.stock_misreads or (to_save and writer.stock_fails(contents, reads)):
            section["stock_transformers"] = why
        config.stored = writer.describe(contents) | {OUR_KEY: section}
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)  # a source's may be there
        model.config.quantization_config = config
        return layout

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        return encoding.begin(model), {}

    def _dequantize(self, model: PreTrainedModel, dtype: Any = None) -> Any:
        encoding.end(model)
        dequantize(model, getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return model

    def remove_quantization_config(self, model: PreTrainedModel) -> None:
        conversions = getattr(model, compat.WEIGHT_CONVERSIONS)
        super().remove_quantization_config(model)
        setattr(model, compat.WEIGHT_CONVERSIONS, conversions)  # they are the float model's own, and a save needs them
        if self.carried.tensors:
            vars(model)[history.FORMER_QUANTIZER] = self

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True


saving.install()
counting.install()
