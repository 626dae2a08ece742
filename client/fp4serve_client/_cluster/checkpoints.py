"""Decides whether servers that each hold part of a model were given the same checkpoint."""

from collections.abc import Mapping

from fp4serve_client._cluster.endpoint import Endpoint, EndpointInfo
from fp4serve_client._messages.errors import precondition
from fp4serve_proto.checkpoints.identity import Scheme

Servers = Mapping[Endpoint, EndpointInfo]
Checkpoint = frozenset[tuple[str, str]]  # It has the names and digests that one server knew.


def check_one_checkpoint(servers: Servers, seen: set[Checkpoint]) -> None:
    """`seen` gains what these servers know, so that a proof outlasts the server that gave it."""
    shards = {endpoint: held for endpoint, held in servers.items() if held.info.model.fingerprints}
    _check_fingerprints(shards)
    for held in servers.values():
        seen.add(_served(held).union(held.info.model.fingerprints.items()))

    served = {layer for held in shards.values() for layer in _served(held)}
    revisions = {held.info.model.revision for held in shards.values()}
    is_one_commit = len(revisions) == 1 and "" not in revisions
    if not (is_one_commit or any(served <= checkpoint for checkpoint in tuple(seen))):
        remedy = "give one server all the files, or download them all from one commit on the hub"
        if not all(digest for _, digest in served):
            remedy = "upgrade the servers"
        raise precondition(
            f"nothing shows that the layers on {', '.join(it.address for it in shards)} are of one "
            f"checkpoint: {remedy}"
        )


def _served(held: EndpointInfo) -> Checkpoint:
    return frozenset((it.name, it.digest) for it in held.weights.values() if it.read_only)


def _check_fingerprints(shards: Servers) -> None:
    first: dict[str, tuple[str, Endpoint]] = {}
    for endpoint, held in shards.items():
        for part, fingerprint in sorted(held.info.model.fingerprints.items()):
            expected, witness = first.setdefault(part, (fingerprint, endpoint))
            if fingerprint == expected:
                continue
            both = f"{witness.address} and {endpoint.address}"
            if Scheme.of(fingerprint) is not Scheme.of(expected):
                raise precondition(
                    f"the checkpoints of {both} cannot be compared, since only one has the hub's "
                    "digests: give them the same id, or copies of the same folder"
                )
            raise precondition(
                f"{both} hold shards of different checkpoints: they differ in {part}"
            )
