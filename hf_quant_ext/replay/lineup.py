"""Neighbouring blocks that run in one call of C, with the final norm and the head after the last of them."""

import functools
import weakref
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from .calls import Signature
from .recording import Recording
from .watch import Facts, Watch


@dataclass(frozen=True, eq=False)
class Member:
    watch: Watch
    recording: Recording
    lineups: "set[weakref.ref[Lineup]]"  # all that its module is in

    @functools.cached_property
    def outline(self) -> tuple[Any, ...] | None:
        return self.recording.outline()

    @functools.cached_property
    def layer(self) -> int | None:
        """Its place in the cache. A norm or a head has none."""
        sources = self.recording.sources
        return sources[0].layer if sources else None


class _State(NamedTuple):
    """One value, as threads share it."""

    members: tuple[Member, ...]
    callers: tuple[CodeType | None, ...]  # for each, the function that must be running; a block needs none
    facts: Facts | None = None


class Lineup:
    """Modules that each get the output of the one before. Its blocks are otherwise given the same arguments."""

    def __init__(self, first: Member, signature: Signature) -> None:
        self.signature = signature
        self.is_closed = False  # the model once did something else after the last of them
        self._hold((first,), (None,))

    def _hold(self, members: tuple[Member, ...], callers: tuple[CodeType | None, ...]) -> None:
        self._state = _State(members, callers)
        if members:
            members[-1].lineups.add(weakref.ref(self))

    @property
    def members(self) -> tuple[Member, ...]:
        return self._state.members

    def add(self, member: Member, place: int, caller: CodeType | None = None) -> bool:
        """A norm or a head names its `caller`."""
        (members, callers, _), is_block = self._state, member.layer is not None
        if self.is_closed or len(members) != place:
            return False
        if is_block and (members[-1].layer is None or any(other.layer == member.layer for other in members)):
            return False
        self._hold((*members, member), (*callers, caller))
        return True

    def keep(self, count: int) -> None:
        members, callers, _ = self._state
        self._hold(members[:count], callers[:count])

    def followers(self, running: list[CodeType]) -> tuple[Member, ...]:
        """Those after the first that the `running` functions will call, if nothing in any of them has changed."""
        members, callers, facts = self._state
        if len(members) < 2:
            return ()
        if facts is None and (facts := Facts.of_all([member.watch for member in members[1:]])):
            self._state = _State(members, callers, facts)
        if facts is None or not facts.hold():
            self.keep(1)
            return ()
        for place, caller in enumerate(callers):
            if caller is not None and caller not in running:  # as when a base model is called without its head
                return members[1:place]
        return members[1:]
