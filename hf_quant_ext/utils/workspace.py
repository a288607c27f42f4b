"""Where finished work is held. By default that is memory; the command line holds it in a folder."""

import contextlib
import ctypes
import hashlib
import sys
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hf_quant_kernels.files import atomic_write

from .ranks import Ranks

Tensors = dict[str, Tensor]


class Workspace:
    holds_floats = False  # float weights are cast as they load, so the checkpoint's file no longer backs them
    is_partial = False  # other ranks do some of the work, so the model that this process ends with cannot run
    is_on_disk = False
    ranks = Ranks()  # those that work in step with this process

    def owns(self, name: str) -> bool:
        """Whether this process does the piece of work called `name`."""
        return True

    def find(self, name: str) -> Tensors | None:
        """What an earlier run finished."""
        return None

    def spill(self, name: str, tensors: Tensors) -> Tensors:
        """The same values, held wherever this workspace holds things."""
        return tensors


class FolderWorkspace(Workspace):
    """Writes each piece to a file and maps it back, so memory use stays flat and a killed run can go on."""

    is_on_disk = True

    def __init__(self, folder: Path, rank: int = 0, ranks: int = 1, holds_floats: bool = False) -> None:
        """Several `ranks` each solve their own layers, and never wait for each other."""
        self.folder, self._rank, self._owners, self.holds_floats = folder, rank, ranks, holds_floats
        self.is_partial = ranks > 1

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.safetensors"

    def owns(self, name: str) -> bool:
        return zlib.crc32(name.encode()) % self._owners == self._rank

    def find(self, name: str) -> Tensors | None:
        try:
            with safe_open(self._path(name), "pt") as file:
                return {key: file.get_slice(key)[...] for key in file.keys()}  # noqa: SIM118  (not a mapping)
        except (FileNotFoundError, SafetensorError):  # a damaged piece is done again
            return None

    def spill(self, name: str, tensors: Tensors) -> Tensors:
        with atomic_write(self._path(name)) as draft:
            # Copies, as safetensors refuses tensors that share memory.
            save_file({key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}, draft)
        _return_free_memory()
        return self.find(name) or {}


class SharedWorkspace(FolderWorkspace):
    """For ranks that work in step. The first one writes each piece, and all map it."""

    def __init__(self, folder: Path, ranks: Ranks, holds_floats: bool) -> None:
        super().__init__(folder, holds_floats=holds_floats)
        self.ranks, self._alone = ranks, FolderWorkspace(folder)

    def find(self, name: str) -> Tensors | None:
        return self._mapped(name) if self.ranks.from_rank(0, lambda: self._alone.find(name) is not None) else None

    def spill(self, name: str, tensors: Tensors) -> Tensors:
        self.ranks.from_rank(0, lambda: bool(self._alone.spill(name, tensors)))
        _return_free_memory()
        return self._mapped(name)

    def _mapped(self, name: str) -> Tensors:
        if (tensors := self._alone.find(name)) is None:
            raise FileNotFoundError(f"rank {self.ranks.rank} cannot read what rank 0 has written in {self.folder}")
        return tensors


def _return_free_memory() -> None:
    """glibc keeps freed memory that lies between live blocks, which would add up to the size of the model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


_current: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


def current() -> Workspace:
    return _current.get() or Workspace()


def ranks() -> Ranks:
    return current().ranks


@contextlib.contextmanager
def using(workspace: Workspace) -> Iterator[None]:
    token = _current.set(workspace)
    try:
        yield
    finally:
        _current.reset(token)
