"""How much of the host's memory this process may still take."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_CGROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller's name in the list of a process's groups, which is empty in version 2 of cgroups: the file of the
# limit, that of the use, and the statistics of the page cache, which counts as use but is given back on demand.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def _left_in_cgroups() -> Iterator[int]:
    """A container's limit may be set on the process's group, or on any above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, use_file, cache = _CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (_CGROUPS / controller / part for part in (group, *group.parents)):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                statistics = folder / "memory.stat"
                amounts = dict(map(str.split, statistics.read_text().splitlines())) if statistics.exists() else {}
                used = int((folder / use_file).read_text()) - sum(int(amounts.get(key, 0)) for key in cache)
                yield int(limit) - used


def _left_in_address_space() -> Iterator[int]:
    process = psutil.Process()
    if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield limit - process.memory_info().vms


def free_host_memory() -> int:
    limits = [*_left_in_cgroups(), *_left_in_address_space()] if sys.platform == "linux" else []
    return max(0, min([psutil.virtual_memory().available, *limits]))


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch and safetensors raise their general errors, with the system's words in them."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
