"""Chooses how the kernels prefetch, on a processor for which that has not been measured.

A hint that gains a third on one processor does nothing on the next. So a model's first tokens take the hints in turn.
That needs no work of its own, and changes no result.
"""

import statistics
import threading
from collections.abc import Callable
from time import perf_counter

from . import native

_ROUNDS = 8
# A shorter token reads its weights from the caches, where no hint matters.
_SHORTEST_SECONDS = 2e-3
# Timings wander, so another hint must beat the plain one by this factor.
_MARGIN = 0.97
# A hint that has been this much slower than the plain one, twice, is tried no more.
_HOPELESS = 1.25

is_chosen = threading.Event()  # for the whole process


class PrefetchTrial:
    """Times one piece of work that is done again and again."""

    def __init__(self) -> None:
        self._times: dict[str, list[float]] = {name: [] for name in native.PREFETCH_HINTS}
        self._is_over = native.extension.known_prefetch() is not None

    def run(self, work: Callable[[], None]) -> None:
        if self._is_over or is_chosen.is_set():
            return work()
        times = self._times
        name = min(times, key=lambda name: len(times[name]))
        native.extension.use_prefetch(native.PREFETCH_HINTS[name])
        start = perf_counter()
        work()
        times[name].append(perf_counter() - start)
        if len(times[name]) > 1 and min(times[name]) > _HOPELESS * min(times["l1"]):
            del times[name]
        self._is_over = all(len(own) == _ROUNDS for own in times.values())
        native.extension.use_prefetch(native.PREFETCH_HINTS[self._choose() if self._is_over else "l1"])

    def _choose(self) -> str:
        usual = {name: statistics.median(own) for name, own in self._times.items()}
        if usual["l1"] < _SHORTEST_SECONDS:
            return "l1"
        is_chosen.set()
        return min(usual, key=lambda name: usual[name] * (_MARGIN if name == "l1" else 1))
