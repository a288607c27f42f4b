"""compressed-tensors: `pack-quantized`, `int-quantized`, `float-quantized` and the two FP4 formats."""

import importlib.util
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from . import fp4, group_index, transform_config, unpacked
from .base import (
    FLOATS,
    GUARD,
    CheckpointError,
    Contents,
    Fetch,
    Shape,
    Spec,
    UnsupportedCheckpoint,
    Writer,
    packed_layout,
    per_row_group,
    refuse_unknown,
    sibling_key,
    whole_number,
)
from .targets import Targets, experts_pattern, ignored, patterns

# Its names for the number formats that it holds.
_TYPES = {"int": "int", "fp8": "float", "nvfp4": "float", "mxfp4": "float"}
_PACKED = "pack-quantized"
_TAILS = {"codes": "_packed", "scales": "_scale", "zeros": "_zero_point"}
_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized")
_FP4 = {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}
_IN_ACTIVATION_ORDER = (True, "group", "dynamic")
# vLLM's names for one interleaved expert's matrices. They have no `weight_shape`, which it would take for codes.
_WHOLE_EXPERTS = ("w13_weight", "w2_weight")
_LEAVES_OUT_ROTATION = "it would leave out the rotation of the inputs"
_GROUP_KEYS = ("targets", "weights", "input_activations", "output_activations", "format", GUARD)
_ARGUMENT_KEYS = (
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)


def _fp4_keys(weight_key: str) -> fp4.Keys:
    tails, inputs = ("_packed", "_scale", "_global_scale"), sibling_key(weight_key, "input_global_scale")
    codes, block_scales, tensor_scale = (weight_key + tail for tail in tails)
    return fp4.Keys(codes, block_scales, tensor_scale, inputs, divides=True)


def _format(scheme: Scheme) -> str:
    if scheme.has_block_scales:
        return f"{scheme.number}-{_PACKED}"
    return _PACKED if scheme.is_weight_only_integer else f"{_TYPES[scheme.number]}-quantized"


def _arguments(number: str, bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    plain = {"num_bits": bits, "type": _TYPES[number], "strategy": strategy, "symmetric": True, "dynamic": False}
    return plain | {"group_size": None} | more


def _fp4_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    strategy, dynamic, dtype = (
        ("tensor_group", "local", "float8_e4m3fn") if scheme.number == "nvfp4" else ("group", True, "uint8")
    )
    weights = _arguments(scheme.number, 4, strategy, group_size=scheme.group_size, scale_dtype=f"torch.{dtype}")
    inputs = weights | {"dynamic": dynamic} if scheme.activations else None
    return {"targets": targets, "weights": weights, "input_activations": inputs, "format": _format(scheme)}


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    if scheme.has_block_scales:
        return _fp4_group(scheme, targets)
    number, bits, size, shared = scheme.number, scheme.bits, scheme.group_size, scheme.shared_rows
    if size and shared != 1:
        weights = _arguments(number, bits, "block", block_structure=[shared, size])
    elif size:
        weights = _arguments(number, bits, "group", group_size=size)
    else:
        weights = _arguments(number, bits, "tensor" if shared is None and _format(scheme) != _PACKED else "channel")
    inputs = None
    if scheme.activations == "static":
        inputs = _arguments(number, 8, "tensor")
    elif scheme.activations:
        inputs = _arguments(number, 8, "group" if size else "token", dynamic=True, group_size=size)
    weights["symmetric"] = scheme.zero_point == "none"
    return {"targets": targets, "weights": weights, "input_activations": inputs, "format": _format(scheme)}


def _activations(inputs: dict[str, Any] | None, weights: dict[str, Any], block: int | None) -> Any:
    if inputs is None:
        return None
    if (inputs["num_bits"], weights["num_bits"]) != (8, 8) or inputs.get("type", "int") != weights.get("type", "int"):
        kinds = [f"{part['num_bits']}-bit {part.get('type', 'int')}" for part in (weights, inputs)]
        raise UnsupportedCheckpoint(f"{kinds[0]} weights with {kinds[1]} activations")
    if not inputs.get("symmetric", True):
        raise UnsupportedCheckpoint("asymmetric activations")
    strategy, dynamic = inputs.get("strategy") or "tensor", inputs.get("dynamic", False)
    if dynamic is True and (strategy in ("token", "tensor") or (block and inputs.get("group_size") == block)):
        return "dynamic"
    if not dynamic and strategy == "tensor" and not block:
        return "static"
    raise UnsupportedCheckpoint(f"activations with strategy {strategy!r} and dynamic={dynamic!r}")


def _parse_fp4(weights: dict[str, Any], inputs: dict[str, Any] | None, number: str) -> Scheme:
    scheme = fp4.fp4_scheme(number, rounds_inputs=inputs is not None)
    for part in filter(None, (weights, inputs)):
        found = part["num_bits"], part.get("type"), part.get("group_size")
        if found != (4, "float", scheme.group_size) or not part.get("symmetric", True):
            raise UnsupportedCheckpoint("{} with {}-bit {} values in groups of {}".format(number, *found))
    return scheme


def _is_reordered(config: dict[str, Any]) -> bool:
    groups = (config.get("config_groups") or {}).values()
    return any((group.get("weights") or {}).get("actorder") in _IN_ACTIVATION_ORDER for group in groups)


def _parse_group(group: dict[str, Any], stored_as: str) -> Scheme:
    weights = group.get("weights")
    if weights is None or group.get("output_activations"):
        raise UnsupportedCheckpoint("a group that quantizes only activations, or outputs")
    refuse_unknown(group, _GROUP_KEYS)
    for arguments in filter(None, (weights, group.get("input_activations"))):
        refuse_unknown(arguments, _ARGUMENT_KEYS)
    reordered = weights.get("actorder") in _IN_ACTIVATION_ORDER
    if reordered and stored_as != _PACKED:
        raise UnsupportedCheckpoint(f"groups in activation order (actorder) in {stored_as}")
    if stored_as in _FP4:
        return _parse_fp4(weights, group.get("input_activations"), _FP4[stored_as])
    if stored_as not in (_PACKED, *_UNPACKED):
        raise UnsupportedCheckpoint(f"the format {stored_as!r}")
    bits, kind = whole_number(weights["num_bits"], "num_bits", 1, 8), weights.get("type", "int")
    size, symmetric = weights.get("group_size"), weights.get("symmetric", True)
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    fp8 = (kind, bits) == ("float", 8) and stored_as != _PACKED
    allowed = ("group", "channel") if stored_as == _PACKED else ("tensor", "channel", "block" if fp8 else "group")
    if not (fp8 or kind == "int") or strategy not in allowed or not (symmetric or stored_as == _PACKED):
        symmetry = "symmetric" if symmetric else "asymmetric"
        raise UnsupportedCheckpoint(f"{symmetry} {bits}-bit {kind} weights with strategy {strategy!r} in {stored_as}")
    shared = None if strategy == "tensor" else 1
    size = whole_number(size, "group_size", 1) if strategy == "group" else None
    if strategy == "block":
        shared, size = (whole_number(side, "block_structure", 1) for side in weights["block_structure"])
    activations = _activations(group.get("input_activations"), weights, size if fp8 else None)
    if activations and not fp8 and (size or stored_as == _PACKED):
        raise UnsupportedCheckpoint("int8 activations with grouped or packed weights")
    return Scheme(
        bits,
        size,
        1,
        "none" if symmetric else "int",
        "fp8" if fp8 else "int",
        activations,
        shared,
        reordered and bool(size),
    )


class CompressedCodec(Writer):
    name, aliases = "compressed-tensors", ("compressed_tensors", "sparseml")
    vllm_reader, stock_packages = "stock", ("compressed-tensors",)
    keys = (
        *("config_groups", "format", "ignore", "kv_cache_scheme", "sparsity_config", "quantization_status"),
        *("global_compression_ratio", "version", "provider", "run_compressed", "dequantize", "use_optimized_inference"),
        transform_config.KEY,
    )
    marks = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "input_scale")

    def __init__(self, config: dict[str, Any]) -> None:
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnsupportedCheckpoint("sparse storage (sparsity_config)")
        self._rotations = transform_config.parse(config)
        if self._rotations and _is_reordered(config):
            raise UnsupportedCheckpoint("groups in activation order (actorder) beside a transform_config")
        cache = config.get("kv_cache_scheme")
        kind = cache and (cache["num_bits"], cache["type"], cache["strategy"], bool(cache.get("dynamic")))
        if cache and kind != (8, "float", "tensor", False):
            raise UnsupportedCheckpoint(f"the kv_cache_scheme {cache}")
        if not config.get("config_groups"):
            raise UnsupportedCheckpoint("no config_groups")
        self.kv_cache = bool(cache)
        targets = {}
        for group in config["config_groups"].values():
            stored_as = group.get("format") or config.get("format", "dense")
            targets.update(dict.fromkeys(group["targets"], (_parse_group(group, stored_as), stored_as == _PACKED)))
        self._targets, self._ignore = Targets(targets), Targets(dict.fromkeys(config.get("ignore") or (), True))
        self._packed = dict(targets.values())

    def schemes(self) -> set[Scheme]:
        return set(self._packed)

    @property
    def rotates(self) -> bool:
        return bool(self._rotations)

    def rotates_inputs_of(self, names: list[str]) -> bool:
        return transform_config.rotation_of(self._rotations, names, ["Linear"]) is not None

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        found = None if self._ignore.find(names, classes) else self._targets.find(names, classes)
        if found is None:
            return None
        scheme = per_row_group(found[0], shape)
        if (rotation := transform_config.rotation_of(self._rotations, names, classes)) is not None:
            scheme = scheme._replace(rotation=rotation.size or shape[-1])
        self._packed.setdefault(scheme, found[1])
        return scheme

    def weight_key(self, key: str) -> str | None:
        start = key.rpartition("_")[0]
        return start if start.endswith(_WHOLE_EXPERTS) else super().weight_key(key)

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        if (codes := tensors.get(f"{weight_key}_packed")) is not None and codes.dtype == torch.uint8:
            return (*codes.shape[:-1], 2 * codes.shape[-1])
        return tuple(tensors[weight_key].shape if weight_key in tensors else tensors[f"{weight_key}_shape"].tolist())

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        # Older writers also store zero points that must be 0, and a group index that must be in order.
        spare = (f"{weight_key}_zero_point", sibling_key(weight_key, "input_zero_point"), f"{weight_key}_g_idx")
        specs = dict.fromkeys(spare, Spec(None, None, required=False))
        if scheme.rotation is not None:
            scheme.check()
            scheme.shapes(shape)  # raises unless its blocks divide the width
            square = Spec([(scheme.rotation, scheme.rotation)], [*FLOATS, torch.float64], required=False)
            specs |= dict.fromkeys(self._matrix_keys(weight_key), square)
        if scheme.has_block_scales:
            return specs | fp4.layout(_fp4_keys(weight_key), scheme, shape)
        if not self._packed[scheme]:
            return specs | unpacked.layout(weight_key, f"{weight_key}_scale", scheme, shape)
        specs[f"{weight_key}_shape"] = Spec(
            [(len(shape),)], [torch.int64, torch.int32], not weight_key.endswith(_WHOLE_EXPERTS)
        )
        if scheme.reordered:
            specs[f"{weight_key}_g_idx"] = group_index.spec(shape, required=True)
        keys = {field: weight_key + tail for field, tail in _TAILS.items()}
        return specs | packed_layout(keys, scheme._replace(reordered=False), shape)

    def _matrix_keys(self, weight_key: str) -> list[str]:
        return [sibling_key(weight_key, rotation.matrix_name) for rotation in self._rotations]

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        zeros = tensors[f"{weight_key}_zero_point"] if scheme.zero_point == "int" else None
        for key in (f"{weight_key}_zero_point", sibling_key(weight_key, "input_zero_point")):
            if key in tensors and tensors[key] is not zeros and tensors[key].float().any():
                raise CheckpointError(f"{key} is not zero, but quantization_config says that it is symmetric")
        for key in tensors.keys() & self._matrix_keys(weight_key):
            transform_config.check_matrix(key, tensors[key])
        index = tensors.get(index_key := f"{weight_key}_g_idx")
        if index is not None and not scheme.reordered and (index.diff() < 0).any():
            raise CheckpointError(
                f"{index_key} puts groups in activation order, but quantization_config does not say so"
            )
        if scheme.has_block_scales:
            return fp4.decode(_fp4_keys(weight_key), tensors, scheme, shape)
        if f"{weight_key}_packed" not in tensors:
            return unpacked.decode(weight_key, f"{weight_key}_scale", tensors, scheme, shape)
        if (said := tensors.get(f"{weight_key}_shape")) is not None and tuple(said.tolist()) != shape:
            raise CheckpointError(f"{weight_key}_shape says {said.tolist()}, and the layer is {list(shape)}")
        parts = {field: tensors[weight_key + _TAILS[field]] for field in scheme.shapes(shape).keys() & _TAILS.keys()}
        weight = QuantizedWeight(**parts, scheme=scheme, in_features=shape[-1])
        return group_index.gathered(index_key, tensors[index_key], weight) if scheme.reordered else weight

    @classmethod
    def refusal(cls, contents: Contents) -> str | None:
        interleaved = {matrix.scheme for matrix in contents.matrices if matrix.is_interleaved}
        if any(not scheme.is_weight_only_integer or scheme.zero_point != "none" for scheme in interleaved):
            return "it holds experts whose gate and up rows are interleaved only as symmetric weight-only integers"
        if len(interleaved) > 1:
            return "it needs one scheme for all experts whose gate and up rows are interleaved"
        if any(matrix.scheme.rotation and matrix.role != "linear" for matrix in contents.matrices):
            return "vLLM would leave out the rotation of experts or of a head"
        return cls.refusal_of_schemes(contents)

    @staticmethod
    def scheme_refusal(scheme: Scheme) -> str | None:
        if scheme.zero_point == "float" or scheme.axis == 0:
            return "it holds neither float zeros nor groups along axis 0"
        if scheme.reordered:
            return "its readers no longer take groups in activation order"
        return None if scheme.number in _TYPES else f"it does not hold {scheme.number} weights"

    @staticmethod
    def nearest_scheme(scheme: Scheme, width: int, common_group: int) -> Scheme:
        if CompressedCodec.scheme_refusal(scheme) is None:
            return scheme
        if scheme.is_trellis:  # a second rounding to few bits would lose far more than the first
            return Scheme(8, scheme.rotation, 1, "none")
        size = scheme.group_size if scheme.axis == 1 else math.gcd(scheme.group_size or 64, width)
        return Scheme(
            scheme.bits,
            size,
            1,
            "none" if scheme.bits == 8 or (scheme.reordered and scheme.zero_point == "none") else "int",
            rotation=scheme.rotation,
        )

    @staticmethod
    def encode(weight_key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        if weight.scheme.has_block_scales:
            return fp4.encode(_fp4_keys(weight_key), weight)
        if _format(weight.scheme) != _PACKED:
            return unpacked.encode(weight_key, weight)
        tensors = {weight_key + _TAILS[field]: tensor for field, tensor in weight.tensors().items()}
        if weight_key.endswith(_WHOLE_EXPERTS):
            return tensors
        return tensors | {f"{weight_key}_shape": torch.tensor(weight.shape, device="cpu")}

    @classmethod
    def describe(cls, contents: Contents) -> dict[str, Any]:
        roles = ("linear", "expert", "head", "embedding")
        matrices = [matrix._replace(scheme=matrix.scheme._replace(rotation=None)) for matrix in contents.matrices]
        schemes = {role: {m.scheme for m in matrices if m.role == role} for role in roles}
        by_class = len(schemes["linear"]) == 1
        targets: dict[Scheme, dict[str, None]] = {}
        for names, scheme, role, *_ in sorted(matrices, key=lambda matrix: roles.index(matrix.role)):
            if role in ("linear", "expert") and by_class and scheme in schemes["linear"]:
                names = ["Linear"]
            elif role == "expert" and len(schemes["expert"]) == 1:
                names = [experts_pattern(names[0])]  # transformers finds the experts' group only so
            elif role == "head":  # in a model that sees, vLLM has it under another prefix
                names = [*names, rf"re:(.*\.)?{re.escape(names[-1].rpartition('.')[2])}$"]
            else:
                names = [*names, *patterns(names[0], contents)]
            targets.setdefault(scheme, {}).update(dict.fromkeys(names))
        groups = [_group(scheme, list(names)) for scheme, names in targets.items()]
        if contents.stock_misreads:
            groups[0][GUARD] = contents.stock_misreads  # compressed-tensors rejects a field that it does not know
        formats = {group["format"] for group in groups}
        return {
            "quant_method": cls.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": ignored(contents),
            "kv_cache_scheme": _arguments("fp8", 8, "tensor") if contents.kv_cache else None,
        } | transform_config.describe(contents)

    @classmethod
    def stock_needs(cls, config: dict[str, Any]) -> str:
        formats = {config.get("format"), *(group.get("format") for group in config["config_groups"].values())}
        return super().stock_needs(config) + (", and in bfloat16" if formats & _FP4.keys() else "")

    @classmethod
    def stock_opens(cls, config: dict[str, Any]) -> bool:
        is_dense = (config["quant_method"], config.get("format", "dense")) == (cls.name, "dense")
        is_read = (is_dense and not transform_config.is_online(config)) or cls.stock_refusal(config) is None
        return is_read and importlib.util.find_spec("compressed_tensors") is not None

    @classmethod
    def stock_refusal(cls, config: dict[str, Any]) -> str | None:
        if config["quant_method"] != cls.name:
            return super().stock_refusal(config)
        if _is_reordered(config):
            return "compressed-tensors no longer reads groups in activation order"
        if transform_config.is_online(config):
            return _LEAVES_OUT_ROTATION
        is_marked = config.get("quantization_status") == "compressed"
        return None if is_marked else "it would take the codes for weights, as quantization_status is not compressed"

    @classmethod
    def stock_misreads_experts(cls, config: dict[str, Any]) -> bool:
        """It leaves out the global scales of NVFP4 experts."""
        groups = (config.get("config_groups") or {}).values()
        return any(_FP4.get(group.get("format") or config.get("format", "")) == "nvfp4" for group in groups)

    @staticmethod
    def stock_misreads(contents: Contents) -> str | None:
        if any(matrix.scheme.rotation for matrix in contents.matrices):
            return _LEAVES_OUT_ROTATION
        is_lost = any(matrix.role == "expert" and matrix.scheme.number == "nvfp4" for matrix in contents.matrices)
        return "it leaves out the global scales of NVFP4 experts" if is_lost else None

    @staticmethod
    def stock_fails(contents: Contents, initializer_reads: Callable[[list[str]], bool]) -> str | None:
        """As of transformers 5.17 to 5.27."""
        for scheme in {matrix.scheme for matrix in contents.matrices if matrix.role == "expert"}:
            if (
                (scheme.zero_point == "int" or scheme.activations)
                if scheme.is_integer
                else scheme.number == "fp8" and scheme.group_size
            ):
                return "it unpacks only symmetric weight-only experts, and FP8 ones with a scale a row"
        packed = [m.names[-1] for m in contents.matrices if m.role != "expert" and _format(m.scheme).endswith(_PACKED)]
        if packed and initializer_reads(packed):
            return "this model's initializer reads `weight`, which a packed layer lacks there"
        return None
