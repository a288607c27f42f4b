"""What each runtime takes, and the settings that are worth offering for it."""

from typing import Any, NamedTuple

Arguments = dict[str, Any]  # of the quantize command

_TABLES = {"lm_head_bits": 8, "embedding_bits": 8}


class Runtime(NamedTuple):
    name: str
    base_bytes: int  # what it takes with no model
    batch_tokens: int | None  # the most that pass through the model at once; None: a whole prompt
    activation_bytes: int | None  # None: as the model's dtype
    takes_fp8_cache: bool
    offers: dict[str, Arguments]  # by their labels


def _widths(*widths: int) -> dict[str, Arguments]:
    return {f"{bits} bits": {} if bits == 4 else {"nbits": bits} for bits in widths}


def _trellises() -> dict[str, Arguments]:
    return {f"trellis, {bits} bits, 8-bit tables": {"method": "trellis", "nbits": bits} | _TABLES for bits in (4, 3, 2)}


_GGUF = {name: {"gguf_type": name} for name in ("q8_0", "q6_k", "q5_k", "q4_k", "iq4_xs", "q3_k_m", "q2_k")}
_VLLM = {"FP8": {"method": "fp8"}, **_widths(4), "4 bits, 8-bit head": {"lm_head_bits": 8}, **_widths(3)}
_OURS = {**_widths(8, 6, 5, 4), "4 bits, 8-bit tables": _TABLES, **_trellises()}
TRANSFORMERS, VLLM, LLAMA_CPP, MLX = (
    Runtime("transformers", 950 * 10**6, None, None, True, _OURS),
    Runtime("vllm", 1500 * 10**6, 8192, None, True, _VLLM),
    Runtime("llama.cpp", 100 * 10**6, 512, 4, False, _GGUF),
    Runtime("mlx", 300 * 10**6, 2048, None, False, _widths(8, 6, 5, 4, 3)),
)
RUNTIMES = {runtime.name: runtime for runtime in (TRANSFORMERS, VLLM, LLAMA_CPP, MLX)}
