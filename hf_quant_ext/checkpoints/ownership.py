"""Which checkpoints are ours to open, and which are left to stock transformers."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from ..formats import OUR_KEY, codec_for
from ..utils import compat

_take_everything = os.environ.get("HF_QUANT_EXT_ENABLE") == "1"  # unlike a call, it reaches child processes
_for_a_command = False


def enable(on: bool = True) -> None:
    """Open every checkpoint that we support on our kernels, even where stock transformers could open it."""
    global _take_everything
    _take_everything = on


@contextlib.contextmanager
def enabled(on: bool = True) -> Iterator[None]:
    before = _take_everything
    enable(on)
    try:
        yield
    finally:
        enable(before)


@contextlib.contextmanager
def reading_everything() -> Iterator[None]:
    """Also the formats that we read only to convert or examine them."""
    global _for_a_command
    before, _for_a_command = _for_a_command, True
    try:
        with enabled():
            yield
    finally:
        _for_a_command = before


def stock_reads(config: dict[str, Any]) -> bool:
    """Whether the load that is under way works without us, and gives the right weights."""
    codec, model = codec_for(config), compat.config_being_loaded()
    settings = model.get_text_config().to_dict() if hasattr(model, "get_text_config") else {}
    has_experts = any(re.search(r"(num|n)_.*experts", name) and count for name, count in settings.items())
    return codec.stock_opens(config) and not (has_experts and codec.stock_misreads_experts(config))


def is_ours_to_open(config: dict[str, Any]) -> bool:
    """From a checkpoint's `quantization_config`."""
    is_wanted = _for_a_command if codec_for(config).is_for_commands_only else _take_everything
    return OUR_KEY in config or is_wanted or not stock_reads(config)
