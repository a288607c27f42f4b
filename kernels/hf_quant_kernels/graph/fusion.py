"""Joins the small operations between two large ones into one kernel, by their data flow alone.

So a norm goes with the residual sum before it, the rotary embedding of queries with that of keys, and an activation
with its gate.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from .codegen import Section, stays_in_a_row
from .lowering import Formula, lower
from .nodes import Graph, Node


class _Scheduler:
    """A formula waits until a node that has none needs its result."""

    def __init__(self, graph: Graph, launch: Callable[[Sequence[Section]], Node]) -> None:
        self.nodes: list[Node] = []
        self.waiting: dict[int, Formula] = {}
        self._launch, self._outputs = launch, {ref.buffer for ref in graph.outputs}
        self._readers: dict[int, set[Node]] = defaultdict(set)
        for node in graph.nodes:
            for ref in node.reads:
                self._readers[ref.buffer].add(node)

    def compute(self, buffers: Iterable[int]) -> None:
        """In one launch, after any for what they cannot compute on the way."""
        roots = list(dict.fromkeys(buffers))
        while first := self._shared(roots) or [buffer for root in roots for buffer in self._needed_first(root)]:
            self.compute([max(first)])
        if sections := [self._section(root) for root in roots if root in self.waiting]:
            self.nodes.append(self._launch(sections))

    def _ancestry(self, root: int) -> dict[int, Formula]:
        """The waiting formulas that it depends on, and its own, in the order in which they were traced."""
        found, unseen = set(), [root]
        while unseen:
            if (buffer := unseen.pop()) in self.waiting and buffer not in found:
                found.add(buffer)
                unseen += [read.buffer for read in self.waiting[buffer].reads]
        return {buffer: self.waiting[buffer] for buffer in sorted(found)}

    def _read_elsewhere(self, formulas: dict[int, Formula]) -> list[int]:
        own = {formula.node for formula in formulas.values()}
        return [buffer for buffer in formulas if buffer in self._outputs or self._readers[buffer] - own]

    def _shared(self, roots: list[int]) -> list[int]:
        """The sections of one launch run in any order, so none may read what another stores."""
        uses = Counter(buffer for root in roots for buffer in self._ancestry(root))
        return [buffer for buffer, count in uses.items() if count > 1]

    def _needed_first(self, root: int) -> list[int]:
        formulas = self._ancestry(root)
        unlike = [
            buffer
            for buffer in self._read_elsewhere(formulas)
            if self._rows_and_width(buffer) != self._rows_and_width(root)
        ]
        return unlike + [
            read.buffer
            for formula in formulas.values()
            for read in formula.reads
            if read.buffer in formulas and not stays_in_a_row(formula.out, read, formulas[read.buffer].out)
        ]

    def _rows_and_width(self, buffer: int) -> tuple[int, int]:
        out = self.waiting[buffer].out
        return out.numel // out.shape[-1], out.shape[-1]

    def _section(self, root: int) -> Section:
        formulas = self._ancestry(root)
        stored = [formulas[buffer].out for buffer in self._read_elsewhere(formulas)]
        for buffer in formulas:
            del self.waiting[buffer]
        return Section(stored, formulas)


def fuse(graph: Graph, launch: Callable[[Sequence[Section]], Node]) -> Graph:
    """`launch` gives the node that computes some sections."""
    scheduler = _Scheduler(graph, launch)
    on_the_host = {buffer for buffer, tensor in graph.held.items() if tensor.is_cpu}  # torch reads such a scalar
    for node in graph.nodes:
        formula = lower(node)
        if formula is not None and not any(ref.buffer in on_the_host and not ref.shape for ref in node.reads):
            scheduler.waiting[formula.out.buffer] = formula
        else:
            scheduler.compute(ref.buffer for ref in node.reads)
            scheduler.nodes.append(node)
    scheduler.compute(ref.buffer for ref in graph.outputs)
    return Graph(scheduler.nodes, graph.held, graph.outputs)
