"""What the codecs share.

A matrix's tensors are named from its stem: the key that its float weight would have, such as `mlp.up_proj.weight`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

OUR_KEY = "hf_quant_ext"
FORMAT_VERSION = 1
# Written where transformers would misread a checkpoint, to make it raise. vLLM passes over it.
GUARD = "open_with_import_hf_quant_ext"
FLOATS = (torch.float32, torch.float16, torch.bfloat16)

Shape = tuple[int, ...]
# Gives one of a checkpoint's tensors by name, or None if it has none.
Fetch = Callable[[str], Tensor | None]


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not fit its model."""


class Unsupported(CheckpointError):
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
    role: str  # "linear", "head" or "expert"
    rows: int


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


class Writer(Protocol):
    STACKS_EXPERTS: bool

    def refusal(self, contents: Contents) -> str | None:
        """Why the format cannot hold this model."""

    def encode(self, stem: str, weight: QuantizedWeight) -> dict[str, Tensor]: ...

    def describe(self, contents: Contents) -> dict[str, Any]:
        """The `quantization_config`, without our key."""


class Reader:
    """Made from a `quantization_config`."""

    # Last segments of the tensors that only a quantized layer has.
    marks: ClassVar[tuple[str, ...]]
    kv_cache = False

    def __init__(self, config: dict[str, Any]) -> None:
        raise NotImplementedError

    def stem(self, key: str) -> str | None:
        """The stem that `key` shows to be quantized, if any."""
        module, _, last = key.rpartition(".")
        return f"{module}.weight" if last in self.marks else None

    def scheme(self, stem: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch) -> Scheme | None:
        """The scheme of a module with these names and class names, or None if it is float."""
        raise NotImplementedError

    def schemes(self) -> set[Scheme]:
        """Those that the config names. Empty where only the tensors say."""
        return set()

    def shape(self, stem: str, tensors: Mapping[str, Tensor]) -> Shape:
        """Of a matrix that no layer of the model stands for. Raises KeyError if a tensor is missing."""
        return tuple(tensors[stem].shape)

    def layout(self, stem: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        raise NotImplementedError

    def scales_key(self, stem: str) -> str:
        raise NotImplementedError

    def decode(self, stem: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        """`tensors` have been checked against `layout`."""
        raise NotImplementedError


def beside(stem: str, name: str) -> str:
    return stem.removesuffix("weight") + name


def check_layout(layout: dict[str, Spec], stored: Mapping[str, Any], scheme: Scheme) -> None:
    """`stored` holds tensors, or anything else with their shapes and dtypes."""
    for key, (shapes, dtypes, required) in layout.items():
        found = stored.get(key)
        if found is None:
            if required:
                raise CheckpointError(f"The checkpoint lacks {key}, which its layer ({scheme}) needs")
        elif shapes is not None and tuple(found.shape) not in shapes:
            raise CheckpointError(
                f"{key} has the shape {list(found.shape)}; its layer ({scheme}) needs {list(shapes[0])}"
            )
        elif dtypes is not None and found.dtype not in dtypes:
            raise CheckpointError(f"{key} has the dtype {found.dtype}; it must be {' or '.join(map(str, dtypes))}")


_NUMBER = (int, float)
_QUALITY = ("kl", "top_token_agreement", "perplexity", "base_perplexity", "tokens")
# The form of each field of our key: a type, [the form of each item], or {a key, or str for any: the form of its value}.
_SECTION: dict[str, Any] = {
    "method": str,
    "settings": dict,
    "base_model": str,
    "license": {str: str},
    "kept": {str: [str]},
    "calibration": {"tokens": int, "notes": [str]},
    "quality": dict.fromkeys(_QUALITY, _NUMBER),
    "packed_head": bool,
    "shared_embedding": bool,
    "stock_transformers": str,
}


def _has_form(value: Any, form: Any) -> bool:
    if isinstance(form, list):
        return isinstance(value, list) and all(_has_form(item, form[0]) for item in value)
    if not isinstance(form, dict):
        return isinstance(value, form)
    if not isinstance(value, dict):
        return False
    fields = dict.fromkeys(value, form[str]) if str in form else form
    return all(_has_form(value.get(name), wanted) for name, wanted in fields.items())


def our_section(config: dict[str, Any]) -> dict[str, Any] | None:
    if OUR_KEY not in config:
        return None
    section = config[OUR_KEY]
    version = section.get("format_version") if isinstance(section, dict) else None
    if type(version) is not int or version < 1:
        raise CheckpointError(f"quantization_config.{OUR_KEY} has no valid format_version: {version!r}")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"This checkpoint has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade hf-quant-ext."
        )
    for name, form in _SECTION.items():
        if name in section and not _has_form(section[name], form):
            raise CheckpointError(f"quantization_config.{OUR_KEY}.{name} is damaged: {repr(section[name])[:100]}")
    return section


def whole_number(value: Any, name: str, least: int, most: int = 1 << 30) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise Unsupported(f"{name} is {value!r}")
    return value


def per_row_group(scheme: Scheme, shape: Shape) -> Scheme:
    """An integer group wider than the layer is the whole row."""
    wide = scheme.number == "int" and scheme.axis == 1 and (scheme.group_size or 0) > shape[-1]
    return scheme._replace(group_size=None) if wide else scheme
