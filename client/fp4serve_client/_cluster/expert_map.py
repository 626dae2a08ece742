"""Maps experts to servers, and checks that they add up to whole layers of one checkpoint."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from grpc import StatusCode

from fp4serve_client._cluster import pieces
from fp4serve_client._cluster.checkpoints import Checkpoint, check_one_checkpoint
from fp4serve_client._cluster.endpoint import Endpoint, EndpointInfo
from fp4serve_client._messages.errors import Error, precondition
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.versions import describe_mismatch


class Shard(NamedTuple):
    experts: range
    versions: tuple[str, ...]  # A call's results must come from these.
    replicas: Sequence[Endpoint]
    hidden_size: int = 0


class LastComplete(NamedTuple):
    read_only: bool = False
    experts: int = 0


class ExpertMap:
    """A snapshot of the servers. It adds a name to `last_complete` once it has no gap."""

    def __init__(
        self,
        endpoints: list[Endpoint],
        unresolved: list[Error],
        last_complete: dict[str, LastComplete],
        checkpoints: list[Checkpoint],
        is_one_address: bool,
    ) -> None:
        states = {endpoint: endpoint.state for endpoint in endpoints}
        self.reachable = {key: it for key, it in states.items() if isinstance(it, EndpointInfo)}
        self.unreachable = [it for it in states.values() if isinstance(it, Error)] + unresolved
        self._last_complete = last_complete
        self._checkpoints = checkpoints
        self._shards: dict[str, list[Shard]] = {}
        self._is_one_checkpoint = False
        families = {it.address.startswith("[") for it in states}  # One host may have IPv4 and IPv6.
        self.could_be_one_host = is_one_address and len(families) == len(states)
        infos = [held.info for held in self.reachable.values()]
        has_no_others = self.could_be_one_host or (is_one_address and not self.unreachable)
        self.is_one_server = has_no_others and len({info.instance for info in infos}) == 1
        # A lone server that is not a shard can validate every call for itself.
        is_shard = any(info.model.fingerprints for info in infos) or any(
            it.total_experts > it.shape[0]
            for held in self.reachable.values()
            for it in held.weights.values()
        )
        self.is_one_whole_server = self.is_one_server and not is_shard

    def check_any_reachable(self) -> None:
        if not self.reachable:
            codes = [error.code for error in self.unreachable]
            telling = next((it for it in codes if it is not StatusCode.UNAVAILABLE), codes[0])
            raise self._error(telling)

    def names(self) -> list[str]:
        held = self.reachable.values()
        return sorted({n for it in held for n in (*it.weights, *it.info.model.layers_elsewhere)})

    def shards_of(self, name: str) -> list[Shard]:
        """Return the shards in the order of their experts. A gap or an overlap raises."""
        if name not in self._shards:
            holders = self._holders(name)
            shards = self._shards[name] = self._tile(name, holders)
            read_only = all(weights.read_only for weights in holders.values())
            self._last_complete[name] = LastComplete(read_only, shards[-1].experts.stop)
        return self._shards[name]

    def versions_of_parts(self, name: str) -> tuple[str, ...]:
        """Return the version of each shard's part, in the order of their experts."""
        if self.is_one_whole_server:
            return (next(iter(self._holders(name).values())).version,)
        return tuple(shard.versions[0] for shard in self.shards_of(name))

    def holders_of(self, name: str, version: str) -> dict[Endpoint, pb.InfoResponse]:
        held = (
            (endpoint, it.info, it.weights.get(name)) for endpoint, it in self.reachable.items()
        )
        return {key: info for key, info, weights in held if weights and weights.version == version}

    def record_complete_layers(self) -> None:
        """Let even the first call to a layer wait for a shard that has gone since."""
        for name in {it.name for held in self.reachable.values() for it in held.info.model.layers}:
            with contextlib.suppress(Error):
                self.shards_of(name)

    def merged_info(self) -> pb.InfoResponse:
        """Return the first server's info, with limits and promises that hold for all of them."""
        infos = [held.info for held in self.reachable.values()]
        merged = copy.deepcopy(max(infos, key=lambda info: info.HasField("model")))
        for name in pb.Limits.DESCRIPTOR.fields_by_name:
            setattr(merged.limits, name, min(getattr(info.limits, name) for info in infos))
        merged.batch_invariant = all(info.batch_invariant for info in infos)
        return merged

    def merged_weights(self, name: str) -> pb.WeightsInfo:
        """Describe a name as one server would, with a version derived from those of its shards."""
        if self.is_one_whole_server:
            return next(iter(self.reachable.values())).weights[name]
        shards = self.shards_of(name)
        return pieces.merge([self.reachable[it.replicas[0]].weights[name] for it in shards])

    def complete_weights(self) -> Iterator[pb.WeightsInfo]:
        """Describe each name that has no gap or conflict."""
        for name in self.names():
            with contextlib.suppress(Error):
                yield self.merged_weights(name)

    def check_version(self, name: str, required: str) -> None:
        if required != pieces.merged_version(self.versions_of_parts(name)):
            raise precondition(f"version: {describe_mismatch(required, self.merged_weights(name))}")

    def servers_to_change(self, name: str) -> list[Endpoint]:
        """Return each server once. One that missed a change would be at odds with the others."""
        if self.unreachable and not self.is_one_server:
            raise self._error(StatusCode.UNAVAILABLE, f"changing {name!r} needs every server")
        for held in self.reachable.values():
            model = held.info.model
            if name in (*model.layers_elsewhere, *(layer.name for layer in model.layers)):
                raise precondition(f"{name!r} was loaded by --model, and is read-only")
        servers = list({held.info.instance: it for it, held in self.reachable.items()}.values())
        holding = (it.weights[name] for it in self.reachable.values() if name in it.weights)
        needed = max((weights.servers for weights in holding), default=0)
        if len(servers) < needed:  # DNS leaves out a server that is not ready.
            raise self._error(
                StatusCode.UNAVAILABLE,
                f"{name!r} was uploaded to {needed} servers, and only {_addresses(servers)} can be "
                "found: if the others are gone for good, delete it through a client of each IP",
            )
        return servers

    def _holders(self, name: str) -> dict[Endpoint, pb.WeightsInfo]:
        self.check_any_reachable()
        reachable = self.reachable.items()
        holders = {endpoint: it.weights[name] for endpoint, it in reachable if name in it.weights}
        if not holders:
            is_elsewhere = any(name in held.info.model.layers_elsewhere for _, held in reachable)
            was_in_model = self._last_complete.get(name, LastComplete()).read_only
            is_gap = is_elsewhere or was_in_model or self.unreachable
            code = StatusCode.UNAVAILABLE if is_gap else StatusCode.NOT_FOUND
            raise self._error(code, f"no server holds {name!r}: asked {_addresses(self.reachable)}")
        if not self._is_one_checkpoint and any(it.read_only for it in holders.values()):
            check_one_checkpoint(self.reachable, self._checkpoints)
            self._is_one_checkpoint = True
        pieces.check_one_upload(name, holders)
        pieces.check_same_rules(name, holders)
        return holders

    def _tile(self, name: str, holders: dict[Endpoint, pb.WeightsInfo]) -> list[Shard]:
        runs: dict[range, list[Endpoint]] = {}
        for endpoint, weights in holders.items():
            first = weights.layer.first_expert
            runs.setdefault(range(first, first + weights.shape[0]), []).append(endpoint)
        runs = dict(sorted(runs.items(), key=lambda item: (item[0].start, item[0].stop)))
        who = "; ".join(f"{_format_range(run)} on {_addresses(it)}" for run, it in runs.items())

        if any(one.stop > two.start for one, two in itertools.pairwise(runs)):
            message = f"the shards of {name!r} overlap, so split them all alike: experts {who}"
            raise precondition(message)
        shards = []
        for run, endpoints in runs.items():
            if len(versions := {holders[endpoint].version for endpoint in endpoints}) > 1:
                each = ", ".join(f"{holders[it].version} on {it.address}" for it in endpoints)
                raise precondition(
                    f"the replicas of {name!r} are of different checkpoints or uploads: experts "
                    f"{_format_range(run)} have version {each}"
                )
            shards.append(Shard(run, (*versions,), endpoints, holders[endpoints[0]].shape[-1]))
        if len(runs) > 1:
            pieces.check_same_source(name, holders)

        total = max(self._total_experts(name), *(it.total_experts for it in holders.values()))
        stops = [0, *(run.stop for run in runs)]
        starts = [*(run.start for run in runs), total]
        if gaps := [_format_range(gap) for gap in map(range, stops, starts) if gap]:
            message = f"no server holds experts {' and '.join(gaps)} of {name!r}: found {who}"
            raise self._error(StatusCode.UNAVAILABLE, message)
        return shards

    def _total_experts(self, name: str) -> int:
        """No server knows this for a layer that was split by hand, and may lack its last piece."""
        layers = (layer for it in self.reachable.values() for layer in it.info.model.layers)
        before = self._last_complete.get(name, LastComplete()).experts if self.unreachable else 0
        return max((it.total_experts for it in layers if it.name == name), default=before)

    def _error(self, code: StatusCode, *message: str) -> Error:
        return Error(code, "; ".join([*message, *(error.message for error in self.unreachable)]))


def _format_range(run: range) -> str:
    return f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])


def _addresses(endpoints: Iterable[Endpoint]) -> str:
    return ", ".join(endpoint.address for endpoint in endpoints)
