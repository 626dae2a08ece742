"""Finding a fleet's servers, and keeping track of which of them answer."""

import os
import threading
import time
import weakref
from concurrent.futures import Future
from functools import partial

from fp4serve_client._connection import Settings
from fp4serve_client._links.deadlines import seconds_left
from fp4serve_client._messages import errors
from fp4serve_client._messages.errors import Error
from fp4serve_client._shards import addresses
from fp4serve_client._shards.coverage import Coverage, Served
from fp4serve_client._shards.errands import Errands
from fp4serve_client._shards.member import Holdings, Member

_REFRESH_SECONDS = 5.0  # between looks for new and recovered servers, while calls are being made
_STRAGGLER_SECONDS = 5.0  # that a survey waits for the rest, once some server answers
_SPARE_SECONDS = 0.25  # in its place, for what it can probably do without


class Roster:
    def __init__(self, given: list[str], settings: Settings) -> None:
        self.given, self.process, self._settings = given, os.getpid(), settings
        self.served: dict[str, Served] = {}
        self.has_met_server = self.is_closed = False
        self._members: dict[str, dict[str, Member]] = {address: {} for address in given}
        self._unresolved = {each: errors.unavailable(each, "not looked up yet") for each in given}
        self._ever_enrolled = weakref.WeakSet[Member]()
        self._errands = Errands()
        self._changing, self._surveying = threading.RLock(), threading.Lock()
        self._surveyed_at = self._refreshed_at = -float("inf")
        self._publish()

    def survey(self, deadline: float) -> None:
        """Looks the names up, and asks every server what it holds."""
        wanted_at = time.monotonic()
        if not self._surveying.acquire(timeout=seconds_left(deadline) or -1):
            raise errors.expired()
        try:
            if self._surveyed_at < wanted_at:  # or another caller's will do
                started = self._refreshed_at = time.monotonic()
                self._look_up_all(deadline)
                self._ask_everyone(deadline)
                self.coverage.note_whole_layers()
                self._surveyed_at = started
        finally:
            self._surveying.release()
        if self.is_closed:
            raise errors.closed()

    def refresh(self) -> None:
        """Returns at once."""
        if (now := time.monotonic()) > self._refreshed_at + _REFRESH_SECONDS:
            self._refreshed_at = now
            for address in self.given:
                if addresses.is_name(address):
                    self._look_up(address).add_done_callback(partial(self._ask_the_silent, address))
                else:
                    self._ask_the_silent(address)

    def note(self, member: Member, state: Holdings | Error) -> None:
        with self._changing:
            member.state = state
            self.has_met_server |= isinstance(state, Holdings)
            self._publish()

    def close(self) -> None:
        if self.process == os.getpid():
            self.is_closed = True
            with self._changing:
                members = list(self._ever_enrolled)
            for member in members:
                member.connection.close()

    def _everyone(self) -> list[Member]:
        with self._changing:
            return [member for found in self._members.values() for member in found.values()]

    def _publish(self) -> None:
        unresolved = list(self._unresolved.values())
        self.coverage = Coverage(self._everyone(), unresolved, self.served, len(self.given) == 1)

    def _look_up_all(self, deadline: float) -> None:
        lookups = list(map(self._look_up, self.given))
        if self.coverage.answering and not self._unresolved:  # they will do if the resolver hangs
            self._errands.wait_at_most(_SPARE_SECONDS, lookups, deadline)
        else:
            self._errands.wait_for_one_then(_STRAGGLER_SECONDS, lookups, deadline)

    def _look_up(self, address: str) -> Future[bool]:
        return self._errands.start(address, partial(self._enrol, address), may_join=True)

    def _enrol(self, given: str) -> bool:
        """If a name cannot be looked up, its servers of before stay."""
        name = given if addresses.is_name(given) else None
        try:
            found, known = addresses.resolve(name) if name else [given], self._members[given]
            if found == list(known) and given not in self._unresolved:
                return True
            members = {it: known.get(it) or Member(it, name, self._settings) for it in found}
        except (OSError, ValueError) as error:
            with self._changing:
                self._unresolved[given] = errors.unavailable(given, error)
                self._publish()
            return False
        with self._changing:
            self._members[given] = members
            self._ever_enrolled.update(members.values())
            self._unresolved.pop(given, None)
            self._publish()
        if self.is_closed:
            self.close()
        return True

    def _ask_the_silent(self, address: str, _: object = None) -> None:
        for member in self._members[address].values():
            if isinstance(member.state, Error):
                self._ask(member)

    def _ask_everyone(self, deadline: float) -> None:
        before = {member: member.state for member in self._everyone()}
        asked = {self._ask(member): member for member in before}
        grace = _SPARE_SECONDS if self.coverage.could_be_one_host else _STRAGGLER_SECONDS
        for late in self._errands.wait_for_one_then(grace, asked, deadline):
            member = asked[late]
            with self._changing:
                if member.state is before[member] and isinstance(member.state, Holdings):
                    self.note(member, member.silence("it is slow to answer"))

    def _ask(self, member: Member) -> Future[bool]:
        def ask() -> bool:
            self.note(member, state := member.ask())
            return isinstance(state, Holdings)

        # One that answers is asked afresh, since it may have changed a moment ago.
        return self._errands.start(member, ask, may_join=isinstance(member.state, Error))
