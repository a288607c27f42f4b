"""The sequential pipeline: runs the model's own forward on every batch, and pauses each in front of each block.

This needs no knowledge of what a model does between its blocks. Each batch has a thread, which serves only as a
resumable stack: one runs at a time.
"""

import itertools
import queue
import threading
import weakref
from collections.abc import Generator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hf_quant_kernels.cpu import native

from ...data.samples import Batch
from ...utils import workspace


class BlockInputs(NamedTuple):
    """What one batch is about to pass to a block."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: Tensor | None  # of the batch's tokens; False is padding
    batch: int = 0
    follows: nn.Module | None = None  # the block whose output is its first tensor, if there is one

    @property
    def hidden(self) -> Tensor:
        return first_tensor((self.args, self.kwargs))


def first_tensor(tree: Any) -> Tensor:
    return next((leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)), torch.empty(0))


class _Stop(BaseException):
    """Unwinds a forward whose remainder is not needed."""


class _Run(threading.Thread):
    def __init__(self, model: nn.Module, batch: Batch, number: int) -> None:
        super().__init__(daemon=True)
        self.model, self.batch, self.number = model, batch, number
        self.left: tuple[nn.Module, weakref.ref[Tensor]] | None = None  # the last block that it ran, and its output
        self.block: nn.Module | None = None  # where it waits; None once it has ended
        self.call = BlockInputs((), {}, None)
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._away: list[tuple[weakref.ref[Tensor], torch.device]] = []
        self.start()

    def run(self) -> None:
        failure = None
        try:
            if self._orders.get():
                with torch.no_grad():
                    self.model(**self.batch)
        except _Stop:
            pass
        except BaseException as error:
            failure = error
        self.block = None
        self._reports.put(failure)

    def pause(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        """Called on this thread. While it waits, the activations that it has passed to blocks stay on the CPU."""
        mask = self.batch.get("attention_mask")
        follows = self.left[0] if self.left and self.left[1]() is first_tensor((args, kwargs)) else None
        self.block, self.call = (
            block,
            BlockInputs(args, kwargs, None if mask is None else mask.bool(), self.number, follows),
        )
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and not tensor.is_cpu and not isinstance(tensor, nn.Parameter):
                self._away.append((weakref.ref(tensor), tensor.device))
        self._move(home=False)
        native.release_threads()  # idle workers would slow down those of the solver
        self._reports.put(None)
        if not self._orders.get():
            self._move(home=True)
            raise _Stop
        self._move(home=True)
        self.call = BlockInputs((), {}, None)

    def _move(self, home: bool) -> None:
        self._away = [(reference, device) for reference, device in self._away if reference() is not None]
        for reference, device in self._away:
            if (tensor := reference()) is not None:
                tensor.data = tensor.data.to(device if home else "cpu")

    def advance(self) -> None:
        self._orders.put(True)
        if (failure := self._reports.get()) is not None:
            raise failure

    def stop(self) -> None:
        self._orders.put(False)
        self.join()


def iter_block_inputs(
    model: nn.Module, batches: list[Batch], blocks: list[nn.Module]
) -> Generator[tuple[nn.Module, list[BlockInputs]], None, None]:
    """Each block once, with its calls. The batches then go on through the block as the caller has left it."""
    pending = list(blocks)

    def hook(block: nn.Module, args: Any, kwargs: Any) -> None:
        thread = threading.current_thread()
        if isinstance(thread, _Run) and any(block is other for other in pending):
            thread.pause(block, args, kwargs)

    def note_output(block: nn.Module, _: Any, output: Any) -> None:
        if isinstance(thread := threading.current_thread(), _Run):
            thread.left = block, weakref.ref(first_tensor(output))

    handles = [block.register_forward_pre_hook(hook, with_kwargs=True) for block in blocks]
    handles += [block.register_forward_hook(note_output) for block in blocks]
    runs = [_Run(model, batch, number) for number, batch in enumerate(batches)]
    try:
        ready = runs
        while pending:
            for run in ready:
                run.advance()
            # Batches may differ in their path, as with and without an image. Those that are behind go first.
            waiting = [at for at, block in enumerate(pending) if any(run.block is block for run in runs)]
            block = pending[min(itertools.chain(*workspace.ranks().gather(waiting)), default=0)]
            ready = [run for run in runs if run.block is block]
            calls = [run.call for run in ready]
            yield block, calls
            calls.clear()  # or the caller's loop keeps these inputs in memory beside the next block's
            pending.remove(block)
    finally:
        for run in runs:
            run.stop()
        for handle in handles:
            handle.remove()
