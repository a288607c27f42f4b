"""One codec for each checkpoint format. A codec sees names and tensors, never a model."""

from typing import Any

from .auto_round import AutoRoundCodec
from .awq import AwqCodec
from .base import CheckpointError, Codec, Contents, UnsupportedCheckpoint, Writer, refuse_unknown
from .bitsandbytes import BitsAndBytesCodec
from .compressed import CompressedCodec
from .fp8 import Fp8Codec
from .gptq import GptqCodec
from .hqq import HqqCodec
from .hqq_ext import HqqExtCodec
from .modelopt import ModelOptCodec
from .mxfp4 import Mxfp4Codec
from .section import FORMAT_VERSION, OUR_KEY, our_section

CODECS: list[type[Codec]] = [
    CompressedCodec,
    AwqCodec,
    Fp8Codec,
    HqqCodec,
    HqqExtCodec,
    Mxfp4Codec,
    GptqCodec,
    AutoRoundCodec,
    ModelOptCodec,
    BitsAndBytesCodec,
]


def codecs() -> dict[str, type[Codec]]:
    return {name: codec for codec in CODECS for name in (codec.name, *codec.aliases)}


def writers() -> dict[str, type[Writer]]:
    return {codec.name: codec for codec in CODECS if issubclass(codec, Writer)}


def codec_for(config: dict[str, Any]) -> type[Codec]:
    if (method := str(config.get("quant_method")).lower()) not in codecs():
        raise UnsupportedCheckpoint(f"quant_method {method!r} is not one of {', '.join(codecs())}")
    return codecs()[method]


def reader_for(config: dict[str, Any]) -> Codec:
    """Raises `UnsupportedCheckpoint`, naming what we cannot run."""
    our_section(config)
    codec = codec_for(config)
    try:
        reader = codec(config)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnsupportedCheckpoint(f"its {codec.name} quantization_config is malformed ({cause})") from error
    refuse_unknown(config, {"quant_method", OUR_KEY, *codec.keys})
    return reader
