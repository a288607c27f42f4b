"""AutoRound's format, which has GPTQ's tensors or AWQ's. Read only."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme

from .awq import AwqCodec
from .base import Fetch, Shape, Spec, UnsupportedCheckpoint, refuse_unknown
from .gptq import GPTQ_KEYS, GptqCodec, Lowered, compiled, integer_scheme

_AWQ = "auto_round:auto_awq"
_PACKINGS: dict[str, Lowered] = {
    "auto_round:auto_gptq": "each",
    "auto_round:gptq": "each",
    "auto_round:gptqmodel": None,
    "auto_round": None,
    _AWQ: None,
}
_KEYS = (
    *GPTQ_KEYS,
    "packing_format",
    "extra_config",
    "act_bits",
    "act_group_size",
    "act_sym",
    "act_data_type",
    "act_dynamic",
)


def _packing(config: dict[str, Any]) -> str:
    return config.get("packing_format", "auto_round:auto_gptq")


class AutoRoundCodec(GptqCodec):
    name, stock_packages = "auto-round", ("auto-round",)
    keys = _KEYS

    def __init__(self, config: dict[str, Any]) -> None:
        if (packing := _packing(config)) not in _PACKINGS:
            raise UnsupportedCheckpoint(f"the packing_format {packing!r}")
        self._lowered, self._awq = _PACKINGS[packing], AwqCodec({}) if packing == _AWQ else None
        usual = self._parsed(config)
        if usual is None:
            raise UnsupportedCheckpoint(f"bits is {config['bits']!r}")
        self._usual, self._stored_sizes = usual, {}
        for own in (config.get("extra_config") or {}).values():
            refuse_unknown(own, _KEYS)
        self._own = {name: self._parsed(config | own) for name, own in (config.get("extra_config") or {}).items()}
        self._searches = [(compiled(name), scheme) for name, scheme in self._own.items() if set(name) & set("*+^$[(\\")]

    def _parsed(self, settings: dict[str, Any]) -> Scheme | None:
        if settings["bits"] >= 16:
            return None
        if (
            settings.get("data_type", "int") not in ("int", "int_sym", "int_asym")
            or (settings.get("act_bits") or 16) < 16
        ):
            raise UnsupportedCheckpoint(
                f"data_type {settings.get('data_type')!r} with act_bits {settings.get('act_bits')}"
            )
        scheme = integer_scheme(settings)
        if self._awq and scheme.bits != 4:
            raise UnsupportedCheckpoint(f"awq's packing at {scheme.bits} bits")
        return scheme._replace(zero_point="int") if self._awq else scheme

    def _configured(self, names: list[str]) -> Scheme | None:
        found = [self._own[name] for name in names if name in self._own]
        found += [scheme for pattern, scheme in self._searches if pattern.search(names[0])]
        return found[0] if found else self._usual

    def shape(self, weight_key: str, tensors: Mapping[str, Tensor]) -> Shape:
        return (self._awq.shape if self._awq else super().shape)(weight_key, tensors)

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        return (self._awq.layout if self._awq else super().layout)(weight_key, scheme, shape, fetch)

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        return (self._awq.decode if self._awq else super().decode)(weight_key, tensors, scheme, shape)

    @classmethod
    def vllm_refusal(cls, config: dict[str, Any], schemes: set[Scheme]) -> str | None:
        is_read = _packing(config) in (_AWQ, "auto_round:auto_gptq")
        return None if is_read else f"it refuses the packing_format {_packing(config)!r}; convert the checkpoint"
