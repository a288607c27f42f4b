"""Holds the float weights for a method that must see many layers at once, if it can without the host's memory."""

import shutil
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoints.files import Files
from ..checkpoints.reading import Locator
from ..model.structure import Layer
from ..nn import ExpandingWeight
from ..utils import workspace
from ..utils.devices import CPU
from ..utils.messages import warn

_SPARE_DISK = 1 << 30


class FloatStore(dict[Layer, Tensor]):
    """On their device if it has room. Otherwise mapped from the checkpoint, or from a temporary file if they differ."""

    def __init__(self, files: Files | None = None, locator: Locator | None = None) -> None:
        super().__init__()
        self.resident_on: set[torch.device] = set()  # the devices that have room for them
        self._files = files or Files([])
        plain = [key for key in self._files.headers if locator and locator.converted(key) is None]
        self._stored = {locator.plain(key): key for key in plain if locator}
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._disk_is_full = False

    def add(self, layer: Layer, tensor: Tensor) -> None:
        space = workspace.current()
        if isinstance(tensor, ExpandingWeight):
            self[layer] = tensor
        elif tensor.is_cpu and (CPU in self.resident_on or space.is_on_disk):
            # transformers has mapped it, unless it was cast or, as experts are, merged.
            self[layer] = _spilled(space, layer, tensor) if layer.is_experts or space.holds_floats else tensor
        elif tensor.device in self.resident_on:
            self[layer] = tensor
        elif (mapped := self._as_stored(layer, tensor)) is not None:
            self[layer] = mapped
        else:
            self[layer] = _spilled(self._on_disk(space, tensor.nbytes), layer, tensor).cpu()

    def _as_stored(self, layer: Layer, tensor: Tensor) -> Tensor | None:
        key = self._stored.get(layer.key)
        if key is None or self._files.headers[key] != (tensor.shape, tensor.dtype):
            return None
        mapped = self._files.mapped(key)
        # A checkpoint may hold two tensors that load into one place.
        return mapped if torch.equal(mapped[-1], tensor[-1].cpu()) else None

    def _on_disk(self, space: workspace.Workspace, count: int) -> workspace.Workspace:
        if space.is_on_disk or self._disk_is_full:
            return space
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="hf-quant-ext-", ignore_cleanup_errors=True)
        if shutil.disk_usage(self._folder.name).free > count + _SPARE_DISK:
            return workspace.FolderWorkspace(Path(self._folder.name))
        self._disk_is_full = True
        warn(
            f"Neither their device nor {tempfile.gettempdir()} has room for the float weights, so the rest of them "
            "wait in the host's memory. TMPDIR can name a larger disk."
        )
        return space

    def close(self) -> None:
        self.clear()
        if self._folder is not None:
            self._folder.cleanup()


def _spilled(space: workspace.Workspace, layer: Layer, tensor: Tensor) -> Tensor:
    return space.spill(f"float.{layer.name}", {"weight": tensor})["weight"]
