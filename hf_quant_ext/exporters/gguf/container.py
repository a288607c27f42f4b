"""Writes a GGUF file a tensor at a time, wherever its metadata comes from."""

import collections
import contextlib
import errno
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ...checkpoints.gguf_file import SUFFIX
from ...checkpoints.modelfiles import read_json
from ...config.gguf import GgufConfig
from ...utils.extras import require
from ..base import Exporter

# `general.file_type` has other names for these.
_FILE_TYPES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "MXFP4": "MXFP4_MOE"}
# llama.cpp's names, by transformers'.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"repetition_penalty": "penalty_repeat"}


class Output(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str  # in gguf.GGMLQuantizationType
    encode: Callable[[], Tensor]  # gives its bytes


def generation_settings(source: Path) -> dict[str, Any]:
    path = source / "generation_config.json"
    return read_json(path) if path.is_file() else {}


def sampling_defaults(source: Path) -> dict[str, float]:
    """Those that the model's makers recommend, by their keys in the file."""
    settings = generation_settings(source)
    given = {name: value for name in _SAMPLING if (value := settings.get(name)) is not None}
    if wrong := [name for name, value in given.items() if not (isinstance(value, int | float) and abs(value) < 2**31)]:
        raise ValueError(f"{wrong[0]} in {source / 'generation_config.json'} must be a number, not {given[wrong[0]]!r}")
    return {f"general.sampling.{_SAMPLING[name]}": value for name, value in given.items()}


class GgufContainer(Exporter):
    suffix = SUFFIX

    def __init__(self, config: GgufConfig | None) -> None:
        """`config` is that of the work, unless a checkpoint is converted."""
        self._gguf = require("gguf", "Writing GGUF")
        self._mixture = config.mixture.file_type if config and not config.max_size else None
        self.types: dict[str, list[str]] = {}  # of the matrices that were written, with their names
        self.notes: list[str] = []

    def _write(self, path: Path, architecture: str, describe: Callable[[Any], None], outputs: list[Output]) -> None:
        gguf = self._gguf
        with contextlib.closing(gguf.GGUFWriter(path, architecture)) as writer:
            writer.add_file_type(self._file_type(outputs))
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            writer.add_quantized_by("hf-quant-ext")
            describe(writer)
            for output in outputs:
                kind = gguf.GGMLQuantizationType[output.kind]
                count = math.prod(gguf.quant_shape_to_byte_shape(output.shape, kind))
                writer.add_tensor_info(output.name, output.shape, None, count, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for output in outputs:
                _write_tensor(writer, output.encode().numpy())
                if len(output.shape) > 1:
                    self.types.setdefault(output.kind, []).append(output.name.removesuffix(".weight"))

    def _file_type(self, outputs: list[Output]) -> int:
        """The mixture that was asked for, or else the commonest type of the blocks."""
        counts = collections.Counter[str]()
        for output in outputs:
            counts[output.kind] += math.prod(output.shape) if "blk." in output.name else 0
        name = self._mixture or counts.most_common(1)[0][0]
        return self._gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{_FILE_TYPES.get(name, name)}"]

    @staticmethod
    def _add_sampling(writer: Any, defaults: dict[str, float]) -> None:
        for key, value in defaults.items():
            if key.endswith("top_k"):
                writer.add_int32(key, int(value))
            else:
                writer.add_float32(key, value)


def _write_tensor(writer: Any, data: Any) -> None:
    try:
        writer.write_tensor_data(data)
    except OSError as error:
        if error.errno is not None:
            raise
        # numpy says only how many bytes it has written.
        raise OSError(errno.ENOSPC, "No space left for the GGUF file. Free some, and run the same command") from error
