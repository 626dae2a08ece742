"""One call to a fleet: its parts, the replica that each goes to, and what a failure leads to."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

from grpc import StatusCode
from torch import Tensor

from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.replies import Answer
from fp4serve_client._messages.requests import Request
from fp4serve_client._shards.coverage import Coverage, Shard
from fp4serve_client._shards.member import Member
from fp4serve_client._shards.roster import Roster
from fp4serve_client._shards.tokens import Tokens, add_up, split

# What a server says if it has been restarted with another share since it was asked.
_MAY_BE_STALE = (StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND)


@dataclass(slots=True)
class Part:
    shard: int
    request: Request
    tokens: Tokens | None = None  # None if it is the whole call
    outcome: Answer | Error | None = None
    choices: list[Member] = field(init=False)
    member: Member = field(init=False)

    def choose(self) -> Member:
        """Just as it is sent, so that calls which start together see each other's load."""
        self.member = min(self.choices, key=Member.load)
        return self.member


class Call:
    """It outlasts an attempt, so that a part that has been answered is not sent again."""

    def __init__(self, request: Request, roster: Roster) -> None:
        self._request, self._roster = request, roster
        self._shards: list[Shard] = []
        self._parts: list[Part] = []
        named = (output.columns for output in request.form.outputs)
        layer = request.layer_arguments
        self._names = [layer.layer] if layer else [n if isinstance(n, str) else None for n in named]

    def may_wait(self) -> bool:
        """What has never been whole is probably deployed wrongly, and is not waited for."""
        roster = self._roster
        if not roster.coverage.answering or roster.coverage.is_one_whole_server:
            return roster.has_met_server
        return all(name is None or name in roster.served for name in self._names)

    def rounds(self) -> Iterator[list[Part]]:
        """One attempt. The caller gives each part its outcome, or for no parts takes a survey."""
        failed: dict[Member, Error] = {}
        for is_fresh in (False, True):
            try:
                while due := self._assign(failed):
                    yield due
                    self._judge(due, failed)
                return
            except Error as error:
                if is_fresh or not self._casts_doubt(error):
                    raise
            yield []

    def results(self) -> list[Tensor]:
        partials = []
        for part in self._parts:
            assert isinstance(part.outcome, tuple)
            tensors = part.member.connection.results(part.request, part.outcome)
            if part.tokens is None:
                return tensors
            partials.append((part.tokens, tensors[0]))
        assert self._request.layer_arguments
        return [add_up(self._request.layer_arguments, partials)]

    def _casts_doubt(self, error: Error) -> bool:
        if error.code in _MAY_BE_STALE:
            return not self._roster.coverage.is_one_whole_server
        is_about_coverage = error.code in (StatusCode.UNAVAILABLE, StatusCode.FAILED_PRECONDITION)
        return is_about_coverage or not self._roster.coverage.answering

    def _assign(self, failed: dict[Member, Error]) -> list[Part]:
        """The parts that lack an answer, with the replicas that have not failed this attempt."""
        if self._parts and all(part.outcome for part in self._parts):
            return []
        coverage = self._roster.coverage
        shards = self._shards_in(coverage)
        if [each[:2] for each in shards] != [each[:2] for each in self._shards]:
            self._parts = self._cut(coverage, shards)
        self._shards, due = shards, [part for part in self._parts if not part.outcome]
        for part in due:
            replicas = shards[part.shard].replicas
            part.choices = [member for member in replicas if member not in failed]
            if not part.choices:
                raise copy.copy(max((failed[member] for member in replicas), key=_is_busy))
        return due

    def _shards_in(self, coverage: Coverage) -> list[Shard]:
        coverage.check_any_answers()
        if coverage.is_one_whole_server:
            return [Shard(range(0), (), list(coverage.answering))]
        if layer := self._request.layer_arguments:
            return coverage.shards_of(layer.layer)
        found = [None if name is None else coverage.shards_of(name)[0] for name in self._names]
        replicas = [m for m in coverage.answering if all(m in it.replicas for it in found if it)]
        if not replicas:
            names = ", ".join(sorted({repr(name) for name in self._names if name is not None}))
            message = f"no one server holds all of {names}: call them separately"
            raise Error(StatusCode.FAILED_PRECONDITION, message)
        return [Shard(range(0), tuple(it.versions[0] if it else "" for it in found), replicas)]

    def _cut(self, coverage: Coverage, shards: list[Shard]) -> list[Part]:
        if len(shards) == 1 or not (layer := self._request.layer_arguments):
            return [Part(0, self._request)]
        runs = [shard.experts for shard in shards]
        shares = split(layer, coverage.hidden_size(layer.layer), runs)
        return [Part(index, sent, own) for index, (own, sent) in shares.items()]

    def _judge(self, parts: list[Part], failed: dict[Member, Error]) -> None:
        """Takes away each outcome that is no good, and raises the first that no replica mends."""
        lasting = []
        for part in parts:
            shard, member = self._shards[part.shard], part.member
            if not (error := _fault_of(part, shard)):
                continue
            part.outcome = None
            is_away = error.code is StatusCode.UNAVAILABLE
            is_slow = error.code is StatusCode.DEADLINE_EXCEEDED and len(shard.replicas) > 1
            if is_away or is_slow:
                self._roster.note(member, member.blamed(error))
            if is_away or _is_busy(error):
                failed[member] = error
            else:
                lasting.append(error)
        if lasting:
            raise copy.copy(lasting[0])  # or it and this frame would keep each other alive


def _fault_of(part: Part, shard: Shard) -> Error | None:
    if not isinstance(part.outcome, tuple):
        return part.outcome
    _, (reply, _, _), _ = part.outcome
    if shard.versions and reply.versions != shard.versions:
        message = f"{part.member.address} answered with other weights than it had listed"
        return Error(StatusCode.FAILED_PRECONDITION, message)
    return None


def _is_busy(error: Error) -> bool:
    return error.retry_after is not None
