"""Decides whether servers that each hold part of a model were given the same checkpoint."""

from collections.abc import Mapping

from fp4serve_client._cluster.endpoint import Endpoint, EndpointInfo
from fp4serve_client._messages.errors import precondition
from fp4serve_proto.checkpoints.identity import Scheme
from fp4serve_proto.v1 import fp4serve_pb2 as pb

Servers = Mapping[Endpoint, EndpointInfo]
Checkpoint = frozenset[tuple[str, str]]  # It has the names and versions that belong together.


def check_one_checkpoint(servers: Servers, proven: list[Checkpoint]) -> None:
    """`proven` gains these servers' layers, so that a proof outlasts the server that gave it."""
    shards = {endpoint: held for endpoint, held in servers.items() if held.info.model.fingerprints}
    _check_fingerprints(shards)
    served = frozenset((it.name, it.version) for held in shards.values() for it in _layers(held))
    if any(served <= checkpoint for checkpoint in proven):
        return
    if not any(served <= _vouched_for_by(witness, servers) for witness in servers.values()):
        raise precondition(
            f"nothing shows that the layers on {', '.join(it.address for it in shards)} are of one "
            f"checkpoint: {_remedy([held.info.model.digest for held in shards.values()])}"
        )
    proven.append(served)


def _layers(held: EndpointInfo) -> list[pb.WeightsInfo]:
    return [weights for weights in held.weights.values() if weights.read_only]


def _vouched_for_by(witness: EndpointInfo, servers: Servers) -> Checkpoint:
    """Return the layers that are of the witness's checkpoint, by their digest or their commit."""
    model = witness.info.model
    digests = {*model.fingerprints.values(), *(layer.digest for layer in _layers(witness))} - {""}
    return frozenset(
        (layer.name, layer.version)
        for held in servers.values()
        for layer in _layers(held)
        if held is witness
        or layer.digest in digests
        or (model.revision and model.revision == held.info.model.revision)
    )


def _remedy(digests: list[str]) -> str:
    if not all(digests):
        return "upgrade the servers"
    if len(set(map(Scheme.of, digests))) > 1:
        return (
            "only some have the hub's digests, so give them the same id, or copies of one folder "
            "with its hidden .cache"
        )
    return "give one server all the files, or download them all from one commit on the hub"


def _check_fingerprints(shards: Servers) -> None:
    first: dict[tuple[str, Scheme], tuple[str, Endpoint]] = {}
    for endpoint, held in shards.items():
        for part, fingerprint in sorted(held.info.model.fingerprints.items()):
            key = part, Scheme.of(fingerprint)
            expected, witness = first.setdefault(key, (fingerprint, endpoint))
            if fingerprint != expected:
                raise precondition(
                    f"{witness.address} and {endpoint.address} hold shards of different "
                    f"checkpoints: they differ in {part}"
                )
