"""bitsandbytes' NF4, for the commands to read. No fast kernel of ours has its grid, so a load is left to its own."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.numbers import NF4

from .base import FLOATS, CheckpointError, Codec, Fetch, Shape, Spec, UnsupportedCheckpoint

_STATE = "quant_state.bitsandbytes__nf4"
_GROUP, _NESTED_GROUP = 64, 256


class BitsAndBytesCodec(Codec):
    name, methods, is_for_commands_only = "bitsandbytes", (), True
    registered_as = "bitsandbytes_4bit"
    keys = (
        *("load_in_4bit", "_load_in_4bit", "load_in_8bit", "_load_in_8bit", "bnb_4bit_quant_type"),
        *("bnb_4bit_compute_dtype", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage", "llm_int8_threshold"),
        *("llm_int8_skip_modules", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
    )
    stock_packages, stock_note, stock_gets_unsupported = (), "with bitsandbytes installed", True

    def __init__(self, config: dict[str, Any]) -> None:
        if not config.get("load_in_4bit") or config.get("bnb_4bit_quant_type") != "nf4":
            kind = config.get("bnb_4bit_quant_type", "fp4") if config.get("load_in_4bit") else "int8"
            raise UnsupportedCheckpoint(
                f"This checkpoint is in bitsandbytes' {kind}, and we read only its nf4. Quantize its base model."
            )

    def weight_key(self, key: str) -> str | None:
        module, _, last = key.rpartition(".weight.")
        return f"{module}.weight" if module and last in ("absmax", "quant_map", _STATE) else None

    def scheme(
        self, weight_key: str, names: list[str], classes: list[str], shape: Shape, fetch: Fetch
    ) -> Scheme | None:
        # Its blocks run on from one row into the next, so a narrower group may have to hold them.
        return Scheme(4, math.gcd(_GROUP, shape[-1]), 1, "none", "nf4")

    def scales_key(self, weight_key: str) -> str:
        return f"{weight_key}.quant_map"  # which is in float32, as the scales will be

    def layout(self, weight_key: str, scheme: Scheme, shape: Shape, fetch: Fetch) -> dict[str, Spec]:
        blocks, is_nested = -(-math.prod(shape) // _GROUP), fetch(f"{weight_key}.nested_absmax") is not None
        specs = {
            "absmax": Spec([(blocks,)], [torch.uint8] if is_nested else FLOATS),
            "quant_map": Spec([(16,)], [torch.float32]),
            _STATE: Spec(None, [torch.uint8]),
        }
        if is_nested:
            specs["nested_absmax"] = Spec([(-(-blocks // _NESTED_GROUP),)], FLOATS)
            specs["nested_quant_map"] = Spec([(256,)], FLOATS)
        stored = fetch(weight_key)  # for FSDP, the bytes may be stored as floats
        width = 1 if stored is None else stored.itemsize
        codes = Spec([(-(-math.prod(shape) // (2 * width)), 1)], [torch.uint8, *FLOATS])
        return {weight_key: codes} | {f"{weight_key}.{name}": spec for name, spec in specs.items()}

    def decode(self, weight_key: str, tensors: dict[str, Tensor], scheme: Scheme, shape: Shape) -> QuantizedWeight:
        def part(name: str) -> Tensor:
            return tensors[f"{weight_key}.{name}"]

        try:
            state = json.loads(bytes(part(_STATE).tolist()))
            fits = (tuple(state["shape"]), state["blocksize"]) == (shape, _GROUP)
            offset = float(state["nested_offset"]) if f"{weight_key}.nested_absmax" in tensors else None
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{weight_key}.{_STATE} is damaged ({error})") from None
        if not fits or not torch.allclose(
            part("quant_map").cpu(), torch.tensor(NF4, dtype=torch.float32, device="cpu")
        ):
            raise CheckpointError(f"{weight_key} is not NF4 in blocks of {_GROUP}, for a layer of {list(shape)}")
        scales = part("absmax").float()
        if offset is not None:
            outer = part("nested_absmax").float().repeat_interleave(_NESTED_GROUP)[: len(scales)]
            scales = part("nested_quant_map").float()[scales.long()] * outer + offset
        grid = scheme.shapes(shape)["scales"]
        scales = scales.repeat_interleave(_GROUP * grid[-1] // shape[-1])[: math.prod(grid)].view(grid)
        pairs = tensors[weight_key].view(torch.uint8).view(-1, 1)
        codes = torch.cat([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(shape)].view(shape)
        return QuantizedWeight.from_codes(codes, scales, None, scheme)
