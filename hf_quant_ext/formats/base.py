"""What the codecs share.

A matrix's tensors are named from its weight key: the key of its float weight, such as `mlp.up_proj.weight`.
"""

import importlib.util
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.scheme import Shape
from hf_quant_kernels.weight import FLOATS

from ..utils.errors import CheckpointError

# Written where transformers would misread a checkpoint, to make it raise. vLLM passes over it.
GUARD = "open_with_import_hf_quant_ext"

SINGLE: list[Shape] = [(1,), (), (1, 1)]  # the shapes in which formats store one number

# Gives one of a checkpoint's tensors by name, or None if it has none.
Fetch = Callable[[str], Tensor | None]


class UnsupportedCheckpoint(CheckpointError):
    """A checkpoint uses something that we do not run."""


class Spec(NamedTuple):
    """What one stored tensor must look like."""

    shapes: Sequence[Shape] | None  # None: any
    dtypes: Sequence[torch.dtype] | None
    required: bool = True


class Matrix(NamedTuple):
    """A quantized linear layer, or one expert's part, as a config lists it."""

    names: list[str]  # the stored name first
    scheme: Scheme
    role: str  # "linear", "head", "expert" or "embedding"
    rows: int
    is_interleaved: bool = False  # of experts whose gate and up rows take turns


@dataclass
class Contents:
    matrices: list[Matrix] = field(default_factory=list)
    kept: list[list[str]] = field(default_factory=list)  # the names of each float layer, the stored one first
    # Modules that are float throughout, each by the shortest end of its name that no quantized layer has.
    kept_parts: list[str] = field(default_factory=list)
    kept_experts: list[str] = field(default_factory=list)  # the names of float modules of experts
    renamed_in_blocks: bool = False  # a reader may add segments after a block's number
    kv_cache: bool = False
    stock_misreads: str | None = None  # why transformers without us would run this on wrong weights


class Codec:
    """Reads one checkpoint format. It is made from a `quantization_config`."""

    name: ClassVar[str]  # its `quant_method`
    registered_as: ClassVar[str | None] = None  # in transformers, if not by that name
    aliases: ClassVar[tuple[str, ...]] = ()  # older names, which only we still read
    # The keys of its config that we read, and those that only record how it was made or choose a reader's kernels.
    keys: ClassVar[Collection[str]] = ()
    marks: ClassVar[tuple[str, ...]]  # last segments of the tensors that only a quantized layer has
    methods: ClassVar[tuple[str, ...] | None] = None  # those of ours that make such checkpoints; None: its schemes say
    is_for_commands_only = False  # `from_pretrained` leaves it to stock transformers, even after `enable()`
    kv_cache = False  # it may hold the scales of a key-value cache
    declares_kv_cache = True  # and then every attention layer must have them

    # What other readers make of it.
    vllm_reader: ClassVar[Literal["stock", "plugin", None]] = None
    skips_by_substring = False
    stock_packages: tuple[str, ...] | None = None  # what stock transformers needs for it; None: it has no reader
    stock_note = ""  # anything more to say of that
    stock_gets_unsupported = False  # it may read variants that we do not, whatever `stock_opens` says

    @classmethod
    def stock_refusal(cls, config: dict[str, Any]) -> str | None:
        """Why stock transformers does not read this checkpoint, whatever is installed."""
        is_read = cls.stock_packages is not None and config["quant_method"] not in cls.aliases
        return None if is_read else f"it does not read the {config['quant_method']} format"

    @classmethod
    def stock_needs(cls, config: dict[str, Any]) -> str:
        return cls.stock_note or f"with {' and '.join(cls.stock_packages or ())} installed"

    @classmethod
    def stock_opens(cls, config: dict[str, Any]) -> bool:
        """Whether a load works here without us, so that we must leave it alone."""
        modules = [package.replace("-", "_") for package in cls.stock_packages or ()]
        return cls.stock_refusal(config) is None and all(map(importlib.util.find_spec, modules))

    @classmethod
    def stock_misreads_experts(cls, config: dict[str, Any]) -> bool:
        """Whether it would load a model with experts on wrong weights, though `stock_opens`."""
        return False

    @classmethod
    def vllm_refusal(cls, config: dict[str, Any], schemes: set[Scheme]) -> str | None:
        """Why vLLM's reader for the format does not take this checkpoint."""
        return None

    def __init__(self, config: dict[str, Any]) -> None:
        pass

    def cache_scale_key(self, attention: str, name: str) -> str:
        """Where it stores the `k_scale` or `v_scale` of that module."""
        return f"{attention}.{name}"

    def weight_key(self, key: str) -> str | None:
        """The weight key of the matrix that `key` shows to be quantized, if any."""
        module, _, last = key.rpartition(".")
        return f"{module}.weight" if last in self.marks else None

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        """The scheme of a module with these names and class names, or None if it is float."""
        raise NotImplementedError

    def schemes(self) -> set[Scheme]:
        """Those that the config names. Empty where only the tensors say."""
        return set()

    @property
    def rotates(self) -> bool:
        """Whether some layers rotate their inputs, in a way that their tensors do not show."""
        return any(scheme.rotation and not scheme.is_trellis for scheme in self.schemes())

    def rotates_inputs_of(self, names: list[str]) -> bool:
        """For a linear layer that is stored in floating point."""
        return False

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        """Of a matrix that no layer of the model stands for. Raises KeyError if a tensor is missing."""
        return tuple(tensors[weight_key].shape)

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        raise NotImplementedError

    def scales_key(self, weight_key: str) -> str:
        return f"{weight_key}_scale"

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        """`tensors` have been checked against `layout`."""
        raise NotImplementedError

    def examine(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> tuple[Scheme, list[str]]:
        """A quantized matrix's scheme and the keys of its tensors. Raises unless they are all as they must be."""
        if (scheme := self.scheme(weight_key, names, classes, shape, fetch)) is None:
            raise CheckpointError(f"{names[0]} has quantized tensors, but quantization_config does not quantize it")
        try:
            layout = self.layout(weight_key, scheme, shape, fetch)
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"quantization_config does not fit {names[0]}: {error}") from None
        return scheme, [key for key, spec in layout.items() if _is_stored(key, fetch(key), spec, scheme)]


class Writer(Codec):
    """A codec that also writes."""

    stacks_experts = False
    saves_as_itself = False  # another tool's checkpoint keeps this format when it is saved again

    @staticmethod
    def scheme_refusal(scheme: Scheme) -> str | None:
        return None

    @classmethod
    def refusal(cls, contents: Contents) -> str | None:
        """Why the format cannot hold this model."""
        if any(matrix.is_interleaved for matrix in contents.matrices) and not cls.stacks_experts:
            return "it cannot hold experts whose gate and up rows are interleaved"
        return cls.refusal_of_schemes(contents)

    @classmethod
    def refusal_of_schemes(cls, contents: Contents) -> str | None:
        return next(filter(None, (cls.scheme_refusal(matrix.scheme) for matrix in contents.matrices)), None)

    @staticmethod
    def nearest_scheme(scheme: Scheme, width: int, common_group: int) -> Scheme:
        """What a layer is converted to. `common_group` divides every group and width in the model."""
        return scheme

    @staticmethod
    def encode(weight_key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        raise NotImplementedError

    @classmethod
    def describe(cls, contents: Contents) -> dict[str, Any]:
        """The `quantization_config`, without our key."""
        raise NotImplementedError

    @staticmethod
    def stock_misreads(contents: Contents) -> str | None:
        """Why stock transformers would run these layers on wrong weights, with no error."""
        return None

    @staticmethod
    def stock_fails(contents: Contents, initializer_reads: Callable[[list[str]], bool]) -> str | None:
        """Why it would raise. The function tells whether the model's initializer reads the `weight` of such layers."""
        return None


def sibling_key(weight_key: str, name: str) -> str:
    return weight_key.removesuffix("weight") + name


def _is_stored(key: str, found: Tensor | None, spec: Spec, scheme: Scheme) -> bool:
    if found is None:
        if spec.required:
            raise CheckpointError(f"The checkpoint lacks {key}, which its layer ({scheme}) needs")
        return False
    if spec.shapes is not None and tuple(found.shape) not in spec.shapes:
        raise CheckpointError(
            f"{key} has the shape {list(found.shape)}; its layer ({scheme}) needs {list(spec.shapes[0])}"
        )
    if spec.dtypes is not None and found.dtype not in spec.dtypes:
        raise CheckpointError(f"{key} has the dtype {found.dtype}; it must be {' or '.join(map(str, spec.dtypes))}")
    return True


def packed_layout(keys: Mapping[str, str], scheme: Scheme, shape: Shape) -> dict[str, Spec]:
    """For a format that stores a weight's tensors as they are in memory, under these keys by field."""
    shapes = scheme.shapes(shape).items()
    return {
        keys[field]: Spec([size], [dtype] if (dtype := scheme.integer_dtype(field)) else FLOATS)
        for field, size in shapes
    }


def refuse_unknown(settings: Mapping[str, Any], known: Collection[str]) -> None:
    """A setting that we do not know may change what the tensors mean, as a rotation does."""
    for name, value in settings.items():
        if name not in known and value not in (None, {}, []):
            raise UnsupportedCheckpoint(
                f"the setting {name!r}, which we do not know. If it has no effect on the weights, remove it from the "
                "checkpoint's quantization_config"
            )


def whole_number(value: Any, name: str, least: int, most: int = 1 << 30) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise UnsupportedCheckpoint(f"{name} is {value!r}")
    return value


def per_row_group(scheme: Scheme, shape: Shape) -> Scheme:
    """An integer group wider than the layer is the whole row."""
    wide = scheme.is_integer and scheme.axis == 1 and (scheme.group_size or 0) > shape[-1]
    return scheme._replace(group_size=None, reordered=False) if wide else scheme
