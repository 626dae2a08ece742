"""Who holds what, and whether that adds up to whole layers of one checkpoint."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from grpc import StatusCode

from fp4serve_client._messages.errors import Error
from fp4serve_client._shards.addresses import could_be_one_host
from fp4serve_client._shards.member import Holdings, Member
from fp4serve_proto.v1 import fp4serve_pb2 as pb


class Shard(NamedTuple):
    experts: range
    versions: tuple[str, ...]  # that the results of a call must have come from
    replicas: Sequence[Member]


class Served(NamedTuple):
    """What a name was when it was last whole."""

    read_only: bool = False
    experts: int = 0


class Coverage:
    """The servers as they were at one moment.

    Args:
        served: to which each name is added once it is whole.
        is_one_address: whether the client was given just one.
    """

    def __init__(
        self,
        members: list[Member],
        unresolved: list[Error],
        served: dict[str, Served],
        is_one_address: bool,
    ) -> None:
        self.answering = {m: m.state for m in members if isinstance(m.state, Holdings)}
        self._silent = [m.state for m in members if isinstance(m.state, Error)] + unresolved
        self._served, self._is_one_address = served, is_one_address
        self.could_be_one_host = is_one_address and could_be_one_host([m.address for m in members])
        self._shards: dict[str, list[Shard]] = {}

    @functools.cached_property
    def is_one_server(self) -> bool:
        instances = {held.info.instance for held in self.answering.values()}
        has_no_others = self.could_be_one_host or (self._is_one_address and not self._silent)
        return has_no_others and len(instances) == 1

    @functools.cached_property
    def is_one_whole_server(self) -> bool:
        """Which can then judge every call for itself."""
        is_part = any(held.info.model.fingerprints for held in self.answering.values())
        return self.is_one_server and not is_part

    def check_any_answers(self) -> None:
        if not self.answering:
            codes = [error.code for error in self._silent]
            telling = next((it for it in codes if it is not StatusCode.UNAVAILABLE), codes[0])
            raise Error(telling, "; ".join(error.message for error in self._silent))

    def names(self) -> list[str]:
        """All that the servers hold, or know to be another's."""
        held = self.answering.values()
        return sorted({n for it in held for n in (*it.weights, *it.info.model.layers_elsewhere)})

    def shards_of(self, name: str) -> list[Shard]:
        """In the order of their experts, with none missing and none twice."""
        if name not in self._shards:
            holders = self._holders(name)
            shards = self._shards[name] = self._tile(name, holders)
            read_only = all(weights.read_only for weights in holders.values())
            self._served[name] = Served(read_only, shards[-1].experts.stop)
        return self._shards[name]

    def note_whole_layers(self) -> None:
        """So that a call waits for a shard that has gone, even if it is its layer's first."""
        for name in {it.name for held in self.answering.values() for it in held.info.model.layers}:
            with contextlib.suppress(Error):
                self.shards_of(name)

    def whole(self, name: str) -> pb.WeightsInfo:
        """As one server would list it, but with a version made of the shards'."""
        parts = [self.answering[it.replicas[0]].weights[name] for it in self.shards_of(name)]
        (merged := pb.WeightsInfo()).CopyFrom(parts[0])
        if len(parts) > 1:
            merged.shape[0] = sum(part.shape[0] for part in parts)
            merged.resident_bytes = sum(part.resident_bytes for part in parts)
            versions = "".join(part.version for part in parts)
            merged.version = hashlib.sha256(versions.encode()).hexdigest()[: len(merged.version)]
        return merged

    def hidden_size(self, name: str) -> int:
        return self.answering[self.shards_of(name)[0].replicas[0]].weights[name].shape[-1]

    def _holders(self, name: str) -> dict[Member, pb.WeightsInfo]:
        self.check_any_answers()
        holders = {m: it.weights[name] for m, it in self.answering.items() if name in it.weights}
        if not holders:
            models = [held.info.model for held in self.answering.values()]
            is_elsewhere = any(name in model.layers_elsewhere for model in models)
            is_gap = is_elsewhere or self._silent or self._served.get(name, Served()).read_only
            code = StatusCode.UNAVAILABLE if is_gap else StatusCode.NOT_FOUND
            asked = f"asked {_listed(self.answering)}"
            raise Error(code, self._with_the_silent(f"no server holds {name!r}: {asked}"))
        if any(weights.read_only for weights in holders.values()) and self._mixture:
            raise Error(StatusCode.FAILED_PRECONDITION, self._mixture)
        (first, its), *others = holders.items()
        for other, theirs in others:
            for trait, (one, two) in _traits(its, theirs).items():
                if one != two:
                    raise Error(
                        StatusCode.FAILED_PRECONDITION,
                        f"{first.address} and {other.address} hold {name!r} with different "
                        f"{trait}, {one} and {two}: give them the same checkpoint and flags",
                    )
        return holders

    @functools.cached_property
    def _mixture(self) -> str | None:
        seen: dict[str, tuple[str, Member]] = {}
        for member, held in self.answering.items():
            for part, fingerprint in sorted(held.info.model.fingerprints.items()):
                expected, witness = seen.setdefault(part, (fingerprint, member))
                if fingerprint != expected:
                    return (
                        f"{witness.address} and {member.address} hold shards of different "
                        f"checkpoints: they differ in {part}"
                    )
        return None

    def _tile(self, name: str, holders: dict[Member, pb.WeightsInfo]) -> list[Shard]:
        runs: dict[range, list[Member]] = {}
        for member, weights in holders.items():
            first = weights.layer.first_expert
            runs.setdefault(range(first, first + weights.shape[0]), []).append(member)
        runs = dict(sorted(runs.items(), key=lambda item: (item[0].start, item[0].stop)))
        who = "; ".join(f"{_spelled(run)} on {_listed(members)}" for run, members in runs.items())

        if any(one.stop > two.start for one, two in itertools.pairwise(runs)):
            message = f"the shards of {name!r} overlap, so split them all alike: experts {who}"
            raise Error(StatusCode.FAILED_PRECONDITION, message)
        shards = []
        for run, members in runs.items():
            if len(versions := {holders[member].version for member in members}) > 1:
                each = ", ".join(f"{holders[m].version} on {m.address}" for m in members)
                raise Error(
                    StatusCode.FAILED_PRECONDITION,
                    f"the replicas of {name!r} are of different checkpoints or uploads: experts "
                    f"{_spelled(run)} have version {each}",
                )
            shards.append(Shard(run, (*versions,), members))

        total = self._total_experts(name)
        stops, starts = [0, *(run.stop for run in runs)], [*(run.start for run in runs), total]
        if gaps := [_spelled(gap) for gap in map(range, stops, starts) if gap]:
            message = f"no server holds experts {' and '.join(gaps)} of {name!r}: found {who}"
            raise Error(StatusCode.UNAVAILABLE, self._with_the_silent(message))
        return shards

    def _total_experts(self, name: str) -> int:
        """Of an uploaded layer nobody can say, but its last shard may be one that is away."""
        layers = (layer for it in self.answering.values() for layer in it.info.model.layers)
        before = self._served.get(name, Served()).experts if self._silent else 0
        return max((it.total_experts for it in layers if it.name == name), default=before)

    def _with_the_silent(self, message: str) -> str:
        return "; ".join([message, *(error.message for error in self._silent)])


def _traits(one: pb.WeightsInfo, two: pb.WeightsInfo) -> dict[str, list[object]]:
    """What all holders of a name must agree on."""
    pair = (one, two)
    return {
        "kinds": ["a layer" if it.HasField("layer") else "a weight set" for it in pair],
        "origins": ["--model" if it.read_only else "an upload" for it in pair],
        "shapes of an expert": [it.shape[1:] for it in pair],
        "activation functions": [it.layer.activation for it in pair],
        "activations": [it.layer.activations for it in pair],
        "values of router_weight_on_input": [it.layer.router_weight_on_input for it in pair],
    }


def _spelled(run: range) -> str:
    return f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])


def _listed(members: Iterable[Member]) -> str:
    return ", ".join(member.address for member in members)
