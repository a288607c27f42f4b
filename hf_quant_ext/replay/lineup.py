"""Neighbouring blocks that run in one call of C, with the final norm and the head after the last of them."""

import functools
import weakref
from dataclasses import dataclass
from types import CodeType
from typing import Any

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


class Lineup:
    """Modules that each get the output of the one before. Its blocks are otherwise given the same arguments."""

    def __init__(self, first: Member, signature: Signature) -> None:
        self.signature = signature
        self.is_closed = False  # the model once did something else after the last of them
        self._callers: dict[Member, CodeType] = {}  # of the norm and the head
        self._hold((first,))

    def _hold(self, members: tuple[Member, ...]) -> None:
        self._state: tuple[tuple[Member, ...], Facts | None] = members, None  # one value, as threads share it
        if members:
            members[-1].lineups.add(weakref.ref(self))

    @property
    def members(self) -> tuple[Member, ...]:
        return self._state[0]

    def add(self, member: Member, place: int, caller: CodeType) -> bool:
        members, is_block = self.members, member.layer is not None
        if self.is_closed or len(members) != place:
            return False
        if is_block and (members[-1].layer is None or any(other.layer == member.layer for other in members)):
            return False
        if not is_block:
            self._callers = {**self._callers, member: caller}
        self._hold((*members, member))
        return True

    def keep(self, count: int) -> None:
        kept = self.members[:count]
        self._hold(kept)
        self._callers = {member: caller for member, caller in self._callers.items() if member in kept}

    def followers(self, running: list[CodeType]) -> tuple[Member, ...]:
        """Those after the first that the `running` functions will call, if nothing in any of them has changed."""
        members, facts = self._state
        if len(members) < 2:
            return ()
        if facts is None and (facts := Facts.of_all([member.watch for member in members[1:]])):
            self._state = members, facts
        if facts is None or not facts.hold():
            self.keep(1)
            return ()
        for member, caller in self._callers.items():
            if caller not in running and member in members:  # as when a base model is called without its head
                members = members[: members.index(member)]
        return members[1:]
