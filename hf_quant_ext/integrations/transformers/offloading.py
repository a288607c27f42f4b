"""Puts offloading off until the work is done, for a job that must have all layers at hand."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

from transformers.integrations.accelerate import accelerate_dispatch

from ...utils import compat, workspace
from ...utils.devices import accelerators_in


def is_offloading(device_map: dict[str, Any]) -> bool:
    places = set(map(str, device_map.values()))
    return "disk" in places or ("cpu" in places and bool(accelerators_in(device_map)))


class DeferredOffloading:
    """The model loads onto the CPU, where it is mapped from its files, and each block visits the accelerator.

    A layer that was meant for the disk ends up mapped from a file there, which serves as well as reading it each time.
    """

    def __init__(self, device_map: dict[str, Any], stays: bool = False) -> None:
        """Changes `device_map`, which the load is about to follow. A model that `stays` is left on the CPU."""
        self._wanted = {name: "cpu" if place == "disk" else place for name, place in device_map.items()}
        self._moves = not stays and bool(accelerators_in(device_map))
        self._folder = None
        if "disk" in device_map.values():
            if parent := compat.offload_folder():
                Path(parent).mkdir(parents=True, exist_ok=True)
            self._folder = tempfile.TemporaryDirectory(prefix="hf-quant-ext-", dir=parent, ignore_cleanup_errors=True)
        device_map.clear()
        device_map[""] = "cpu"

    def holding_results(self) -> contextlib.AbstractContextManager[None]:
        if self._folder is None:
            return contextlib.nullcontext()
        return workspace.using(workspace.FolderWorkspace(Path(self._folder.name)))

    def dispatch(self, model: Any) -> None:
        if self._moves:
            accelerate_dispatch(model, None, self._wanted, None, None, False)
        if self._folder is not None:
            self._folder.cleanup()  # a mapping outlives its file's name
