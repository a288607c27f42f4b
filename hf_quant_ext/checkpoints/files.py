"""A checkpoint's tensors, known by their headers until one is asked for."""

import errno
import functools
import math
import os
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..formats import CheckpointError
from ..utils.memory import is_out_of_memory
from . import modelfiles
from .hub import HubModel

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool},
}
# Tensors up to this size hold settings, which are read with the headers.
_SETTING = 16
# For a model on the Hub: requests at a time, and the most unwanted bytes that are read to save one.
_REQUESTS, _LONGEST_GAP = 16, 4096


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any  # a torch dtype, or the file's name for one that we do not know

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * getattr(self.dtype, "itemsize", 1)


class Files:
    def __init__(self, paths: Iterable[str | os.PathLike[str]], state_dict: Mapping[str, Any] | None = None) -> None:
        self.headers: dict[str, Header] = {}
        self._sources: dict[str, Any] = {}
        self._add_tensors(state_dict or {})
        for path in map(str, paths):
            try:
                self._add(path)
            except (SafetensorError, OSError, RuntimeError, EOFError, pickle.UnpicklingError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise OSError(errno.ENOMEM, f"Too little memory to map {path}; see `ulimit -v`") from error
                raise CheckpointError(f"{path} is missing, truncated or damaged: {error}") from error

    def _add(self, path: str) -> None:
        if path.endswith(".safetensors"):
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118  (not a mapping)
                part = self._sources[key] = file.get_slice(key)
                self.headers[key] = Header(tuple(part.get_shape()), _DTYPES.get(part.get_dtype(), part.get_dtype()))
        else:
            # torch's format before 1.6 is no zip file, and cannot be mapped.
            self._add_tensors(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))

    def _add_tensors(self, state_dict: Mapping[str, Any]) -> None:
        for key, tensor in state_dict.items():
            if isinstance(tensor, Tensor):
                self._sources[key], self.headers[key] = tensor, Header(tuple(tensor.shape), tensor.dtype)

    def mapped(self, key: str) -> Tensor:
        """On the CPU, and backed by its file."""
        return self._sources[key][...]

    def peek(self, key: str) -> Tensor | None:
        """A small tensor itself, a larger one on the meta device, or None if there is none."""
        if key not in self.headers:
            return None
        shape, dtype = self.headers[key]
        if not isinstance(dtype, torch.dtype):
            raise CheckpointError(f"{key} has the dtype {dtype}, which we do not read")
        if torch.Size(shape).numel() > _SETTING:
            return torch.empty(shape, dtype=dtype, device="meta")
        return self.mapped(key)


class HubFiles(Files):
    """Nothing is downloaded but headers and settings, so a larger tensor is only ever on the meta device."""

    def __init__(self, model: HubModel) -> None:
        super().__init__(())
        self._model = model
        self._small: list[tuple[str, int, int, str]] = []  # the file, the start, the end and the key
        names = [path.name for path in modelfiles.weight_files(model.folder)]
        with ThreadPoolExecutor(_REQUESTS) as pool:
            for name, tensors in zip(names, pool.map(model.header, names), strict=True):
                for key, tensor in tensors.items():
                    self.headers[key] = Header(tuple(tensor["shape"]), _DTYPES.get(tensor["dtype"], tensor["dtype"]))
                    if 0 < math.prod(tensor["shape"]) <= _SETTING:
                        start, end = tensor["data_offsets"]
                        self._small.append((name, start, end, key))

    @functools.cached_property
    def _settings(self) -> dict[str, bytes]:
        """There may be some for each layer, so those that lie close together share a request."""
        runs: list[list[tuple[str, int, int, str]]] = []
        for place in sorted(self._small):
            if not runs or runs[-1][-1][0] != place[0] or place[1] - runs[-1][-1][2] > _LONGEST_GAP:
                runs.append([])
            runs[-1].append(place)
        with ThreadPoolExecutor(_REQUESTS) as pool:
            contents = list(pool.map(lambda run: self._model.read(run[0][0], run[0][1], run[-1][2]), runs))
        return {
            key: content[start - run[0][1] : end - run[0][1]]
            for run, content in zip(runs, contents, strict=True)
            for _, start, end, key in run
        }

    def mapped(self, key: str) -> Tensor:
        shape, dtype = self.headers[key]
        dtype = dtype if isinstance(dtype, torch.dtype) else torch.uint8
        if not 0 < math.prod(shape) <= _SETTING:
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.frombuffer(bytearray(self._settings[key]), dtype=dtype).view(shape)
