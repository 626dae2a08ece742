"""Decides whether the pieces of a name that servers hold belong together, and describes the sum."""

import copy
import hashlib
from collections.abc import Mapping, Sequence

from fp4serve_client._cluster.endpoint import Endpoint
from fp4serve_client._messages.errors import precondition
from fp4serve_proto.v1 import fp4serve_pb2 as pb

Holders = Mapping[Endpoint, pb.WeightsInfo]

REPLACEMENT_RETRY_SECONDS = 0.02


def check_one_upload(name: str, holders: Holders) -> None:
    """An upload reaches its servers one after another, so the others are worth waiting for."""
    uploads = {it.digest: endpoint.address for endpoint, it in holders.items() if it.servers}
    if len(uploads) > 1:
        error = precondition(
            f"{' and '.join(uploads.values())} hold {name!r} from different uploads: if one was "
            "interrupted, upload it again"
        )
        error.retry_after = REPLACEMENT_RETRY_SECONDS
        raise error


def check_same_rules(name: str, holders: Holders) -> None:
    rules = {endpoint: _rules(weights) for endpoint, weights in holders.items()}
    _check_alike(name, rules, "give them the same checkpoint and flags, or upload it again")


def check_same_source(name: str, holders: Holders) -> None:
    """Pieces are summed only with proof that they were cut from one layer."""
    sources = {
        endpoint: {"revisions": repr(it.revision), "digests": repr(it.digest)}
        for endpoint, it in holders.items()
    }
    _check_alike(name, sources, "only pieces from the same source are summed")
    endpoint, weights = next(iter(holders.items()))
    if not (weights.revision or weights.digest):
        remedy = "upload every piece with the same revision=, or the whole layer to all its servers"
        raise precondition(
            f"nothing shows that the piece of {name!r} on {endpoint.address} belongs with the "
            f"others: {'upgrade the servers' if weights.read_only else remedy}"
        )


def merge(pieces: Sequence[pb.WeightsInfo]) -> pb.WeightsInfo:
    """Describe pieces, in the order of their experts, as one server would describe their sum."""
    merged = copy.deepcopy(pieces[0])
    merged.shape[0] = sum(piece.shape[0] for piece in pieces)
    merged.resident_bytes = sum(piece.resident_bytes for piece in pieces)
    merged.has_bias = any(piece.has_bias for piece in pieces)
    merged.version = merged_version([piece.version for piece in pieces])
    return merged


def merged_version(versions: Sequence[str]) -> str:
    if len(versions) == 1:
        return versions[0]
    return hashlib.sha256("".join(versions).encode()).hexdigest()[: len(versions[0])]


def _rules(weights: pb.WeightsInfo) -> dict[str, object]:
    layer = weights.layer
    return {
        "kinds": "a layer" if weights.HasField("layer") else "a weight set",
        "origins": "--model" if weights.read_only else "an upload",
        "shapes of an expert": weights.shape[1:],
        "activation functions": layer.activation,
        "values of limit": layer.limit or None,
        "values of alpha": layer.alpha or None,
        "activations": layer.activations,
        "values of router_weight_on_input": layer.router_weight_on_input,
        "largest values of input_scale": layer.input_scale,
    }


def _check_alike(name: str, traits: Mapping[Endpoint, Mapping[str, object]], advice: str) -> None:
    (first, its), *others = traits.items()
    for other, theirs in others:
        for trait in its:
            if its[trait] != theirs[trait]:
                raise precondition(
                    f"{first.address} and {other.address} hold {name!r} with different "
                    f"{trait}, {its[trait]} and {theirs[trait]}: {advice}"
                )
