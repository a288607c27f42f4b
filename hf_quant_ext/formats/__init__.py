"""One codec for each checkpoint format. A codec sees names and tensors, never a model."""

from typing import Any

from . import awq, compressed, fp8, hqq, hqq_ext
from .base import FORMAT_VERSION, OUR_KEY, CheckpointError, Contents, Reader, Unsupported, Writer, our_section

READERS: dict[str, type[Reader]] = {
    "compressed-tensors": compressed.CompressedReader,
    "compressed_tensors": compressed.CompressedReader,
    "sparseml": compressed.CompressedReader,
    "awq": awq.AwqReader,
    "fp8": fp8.Fp8Reader,
    "hqq": hqq.HqqReader,
    "hqq_ext": hqq_ext.HqqExtReader,
}
WRITERS: dict[str, Writer] = {"awq": awq, "compressed-tensors": compressed, "hqq_ext": hqq_ext}

__all__ = [
    "FORMAT_VERSION",
    "OUR_KEY",
    "READERS",
    "WRITERS",
    "CheckpointError",
    "Contents",
    "Reader",
    "Unsupported",
    "our_section",
    "reader_for",
]


def reader_for(config: dict[str, Any]) -> Reader:
    """Raises `Unsupported`, naming what we cannot run."""
    our_section(config)
    method = str(config.get("quant_method")).lower()
    if method not in READERS:
        raise Unsupported(f"quant_method {method!r} is not one of {', '.join(READERS)}")
    try:
        return READERS[method](config)
    except (KeyError, TypeError, AttributeError) as error:
        raise Unsupported(f"its {method} quantization_config is malformed ({type(error).__name__}: {error})") from error
