"""Our `HfQuantizer` subclasses. The work of one `from_pretrained` call is done by a job, which is then dropped."""

import copy
import functools
import itertools
from typing import Any

import torch
from torch import nn
from transformers import HqqConfig, PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from hf_quant_kernels.cpu import native

from ... import decode
from ...checkpoints import stock
from ...checkpoints.inventory import CARRIED, Carried
from ...checkpoints.origin import Origin, find_origin, snapshot_of
from ...checkpoints.writing import Layout, choose_layout
from ...config import ExtConfig
from ...formats import OUR_KEY, CompressedCodec, writers
from ...formats.section import DEQUANTIZED
from ...model.structure import CACHE_SCALES, cache_scale_owners
from ...nn import Slot, make_dense, packed_modules
from ...nn.linear import CHANGED_FROM
from ...nn.packed import PARAMETERS
from ...utils import compat
from ...utils.messages import warn
from . import counting, encoding, history, saving
from .load_job import LoadJob
from .quantize_job import QuantizeJob
from .stock_hqq import as_our_config


class ExtQuantizer(HfQuantizer):
    """What all methods share: selection, loading, saving and the module types."""

    format: str | None = None  # to save in, if not the config's
    requires_calibration = False  # here it would mean "can only load"
    is_trainable = is_compileable = True
    carried = Carried()

    def __init__(self, quantization_config: ExtConfig, **kwargs: Any) -> None:
        compat.check()
        # A copy, so that one config can quantize several models.
        super().__init__(copy.deepcopy(quantization_config), **kwargs)
        self.job: QuantizeJob | LoadJob | None = None
        self.origin = Origin()
        self.loaded_from: dict[str, Any] | None = None  # the arguments that found the float weights, without the token
        self.snapshot: dict[str, str] = {}  # the commit and subfolder of the files that were loaded
        self.facts: dict[str, Any] = {}  # saved in our key: reasons for skips, calibration, measured quality

    def adjust_max_memory(self, max_memory: dict[Any, int]) -> dict[Any, int]:
        room = self.job.room if isinstance(self.job, QuantizeJob) else None
        return max_memory if room is None else room.leave_in(max_memory)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        # First called before there is a model, and again once a map such as "auto" has been worked out.
        if self.job is not None and isinstance(device_map, dict):
            self.job.accept(device_map)

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        files = kwargs.get("checkpoint_files")
        self.origin = find_origin(model.config, files, self.quantization_config.stored if self.pre_quantized else None)
        subfolder = compat.download_arguments().get("subfolder")
        self.snapshot = snapshot_of(files) | ({"subfolder": subfolder} if subfolder else {})
        if self.pre_quantized:
            self.job = LoadJob(model, self.quantization_config, files, kwargs.get("device_map"))
        else:
            self.job = QuantizeJob(model, self.quantization_config, files, kwargs.get("device_map"))
            where = {name: value for name, value in self.job.download.items() if name != "token"} | self.snapshot
            self.loaded_from = {"pretrained_model_name_or_path": model.config.name_or_path, **where} if files else None

    def update_weight_conversions(
        self, weight_conversions: list[Any], model: PreTrainedModel | None = None
    ) -> list[Any]:
        # The first point at which the stored names are known. Loading an adapter calls this again.
        return weight_conversions if self.job is None else self.job.begin(weight_conversions)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self.job, QuantizeJob) and param_name in self.job.pending

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        size = self.job.element_size(param_name) if isinstance(self.job, QuantizeJob) else None
        return size or param.element_size()

    def get_quantize_ops(self) -> Any:
        return self.job

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> Any:
        job, self.job = self.job, None
        assert job is not None
        self.facts, self.carried = job.finish(), job.carried
        for _, module in packed_modules(model):
            vars(module).pop("loading", None)
            module.note_scales()
            for name in PARAMETERS.values():
                if name in module._parameters:
                    getattr(module, name).requires_grad_(False)
        self.quantization_config.calibration_data = None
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
        model.config.quantization_config = config
        return layout

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        return encoding.begin(model), {}

    def _dequantize(self, model: PreTrainedModel, dtype: Any = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        modules, made = list(packed_modules(model)), {}
        if any(module.packed.codes.is_meta for _, module in modules):
            raise ValueError(
                "A model with offloaded layers cannot be dequantized in place. Load it without offloading."
            )
        encoding.end(model)
        packed = [module.packed for _, module in modules]
        changed = [vars(module)[CHANGED_FROM] for module in model.modules() if CHANGED_FROM in vars(module)]
        own = model.dtype
        decode.remove(model)
        for name, module in modules:
            # `config.dtype`, which is the default, does not follow `model.to()`.
            wanted = module.dtype if dtype in (None, own, model.config.dtype) else dtype
            shared = id(module.packed.codes), module.transposed
            if shared not in made:
                made[shared] = module.packed.codes, nn.Parameter(module.dense(wanted))
            parent, _, attribute = name.rpartition(".")
            slot = Slot(module) if hasattr(module, "float_class") else Slot(model.get_submodule(parent), attribute)
            make_dense(slot, made[shared][1])
        for module, name in itertools.product(cache_scale_owners(model), CACHE_SCALES):
            del module._parameters[name]
        bits = [old.scheme.bits for old in (*packed, *changed)]
        setattr(model.config, DEQUANTIZED, min(bits, default=None))
        for module in model.modules():
            vars(module).pop(CHANGED_FROM, None)
            if hasattr(module, "config") and hasattr(module.config, "to_dict"):
                vars(module.config).pop(compat.IS_QUANTIZED, None)
        return model if dtype in (None, own, model.config.dtype) else model.to(dtype)

    def remove_quantization_config(self, model: PreTrainedModel) -> None:
        conversions = getattr(model, compat.WEIGHT_CONVERSIONS)
        super().remove_quantization_config(model)
        setattr(model, compat.WEIGHT_CONVERSIONS, conversions)  # they are the float model's own, and a save needs them
        if self.carried.tensors:
            vars(model)[history.FORMER_QUANTIZER] = self

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True


class HqqExtQuantizer(ExtQuantizer):
    pass


class AwqExtQuantizer(ExtQuantizer):
    pass


class W8A8ExtQuantizer(ExtQuantizer):
    pass


class Fp8ExtQuantizer(ExtQuantizer):
    pass


class Fp4ExtQuantizer(ExtQuantizer):
    pass


class ImportedQuantizer(ExtQuantizer):
    def __init__(self, quantization_config: ExtConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if not self.pre_quantized:
            raise ValueError(
                "This quantization_config describes another checkpoint. To quantize, pass an HqqExtConfig."
            )


_QUANTIZERS = {
    "hqq": HqqExtQuantizer,
    "awq": AwqExtQuantizer,
    "w8a8": W8A8ExtQuantizer,
    "fp8": Fp8ExtQuantizer,
    "fp4": Fp4ExtQuantizer,
    "imported": ImportedQuantizer,
}


def quantizer_for(config: ExtConfig | HqqConfig, **kwargs: Any) -> ExtQuantizer:
    """A method needs no subclass of its own."""
    config = config if isinstance(config, ExtConfig) else as_our_config(config)
    return _QUANTIZERS.get(config.method, ExtQuantizer)(config, **kwargs)


saving.install()
counting.install()
