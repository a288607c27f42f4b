"""The processes that share a job. All must make the same calls here, in the same order, on their main threads.

They talk through gloo, from the host's memory. It notices a closed connection at once, and needs no GPU.
"""

import contextlib
import datetime
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_T = TypeVar("_T")
_CPU = torch.device("cpu")
# One rank may work alone for hours, so only the heartbeat has a short limit.
_LONGEST_WAIT, _LONGEST_SILENCE = datetime.timedelta(days=7), datetime.timedelta(minutes=5)
_HEARTBEAT_SECONDS = 1
_LOST = "Another rank has stopped, so this one does too. The same command resumes, with any number of ranks."


class Ranks:
    """As it is, a process that works alone."""

    rank, count, on_this_machine = 0, 1, 1

    def gather(self, value: _T, device: torch.device = _CPU) -> list[_T]:
        """Every rank's value, which is made of tensors and plain types. The others' tensors arrive on `device`."""
        return [value]

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        return tensor

    def from_rank(self, rank: int, make: Callable[[], _T], device: torch.device = _CPU) -> _T:
        """Only that rank calls `make`, and the others wait for the result."""
        found: Any = self.gather(make() if self.rank == rank else None, device)
        return found[rank]

    def share(self, size: int, unit: int = 1) -> slice:
        """This rank's run of so many items, in whole units. It may be empty."""
        units = -(-size // unit)
        start, end = (min(size, units * rank // self.count * unit) for rank in (self.rank, self.rank + 1))
        return slice(start, end)

    def deal(self, items: Sequence[_T], weigh: Callable[[_T], int]) -> list[_T]:
        """This rank's items, in their order. The shares are about equally heavy."""
        loads, own = [0] * self.count, set()
        for number in sorted(range(len(items)), key=lambda number: -weigh(items[number])):
            lightest = loads.index(min(loads))
            loads[lightest] += weigh(items[number])
            if lightest == self.rank:
                own.add(number)
        return [item for number, item in enumerate(items) if number in own]


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(_LOST) from error


class _Group(Ranks):
    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def gather(self, value: _T, device: torch.device = _CPU) -> list[_T]:
        torch.save(value, written := io.BytesIO())
        sizes = torch.zeros(self.count, dtype=torch.int64)
        sizes[self.rank] = written.tell()
        values = []
        for rank, size in enumerate(self.add_up(sizes).tolist()):
            content = written.getbuffer() if rank == self.rank else bytearray(size)
            with _talking():
                dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), rank)
            values.append(value if rank == self.rank else torch.load(io.BytesIO(content), device, weights_only=True))
        return values

    def add_up(self, tensor: Tensor) -> Tensor:
        on_host = tensor.cpu().contiguous()
        with _talking():
            dist.all_reduce(on_host)
        return tensor if on_host is tensor else tensor.copy_(on_host)


def _keep_in_touch(group: Any, is_done: threading.Event, has_failed: threading.Event) -> None:
    """Ends this process if another stops, even in the middle of a long computation."""
    try:
        working = torch.ones(1)
        while working.item() and not has_failed.is_set():
            is_done.wait(_HEARTBEAT_SECONDS)
            dist.all_reduce(working.fill_(not is_done.is_set()), group=group)
    except RuntimeError:
        # The main thread may be about to say what went wrong, or may have caused this by leaving.
        if not has_failed.wait(_HEARTBEAT_SECONDS):
            print(f"error: {_LOST}", file=sys.stderr, flush=True)
            os._exit(1)


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """With the other processes that `torchrun` or `accelerate launch` has started, if there are any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    dist.init_process_group("gloo", timeout=_LONGEST_WAIT)
    is_done, has_failed = threading.Event(), threading.Event()
    arguments = dist.new_group(timeout=_LONGEST_SILENCE), is_done, has_failed
    (heartbeat := threading.Thread(target=_keep_in_touch, args=arguments, daemon=True)).start()
    try:
        yield _Group()
    except BaseException:
        has_failed.set()
        heartbeat.join(2 * _HEARTBEAT_SECONDS)
        raise
    is_done.set()
    heartbeat.join()
    dist.destroy_process_group()
