"""Uploads to all of a cluster's servers, splitting a layer between them, and deletes from all."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import xxhash
from grpc import StatusCode

from fp4serve_client._cluster import pieces
from fp4serve_client._cluster.endpoint import Endpoint
from fp4serve_client._messages import ControlRequest, Error, errors, uploads
from fp4serve_client._messages.uploads import Upload
from fp4serve_client._transport.base import Job, Steps, gather
from fp4serve_kernels import MoELayer, runtime
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import codec


def put(
    upload: Upload, servers: Sequence[Endpoint], deadline: float
) -> Steps[pb.PutWeightsResponse]:
    """Whatever can be checked is checked first, since a refused piece would spoil the old layer."""
    splitting = Job(partial(_split, upload, len(servers)))
    while splitting.outcome is None:
        if time.monotonic() >= deadline:
            raise errors.expired()
        yield splitting, deadline
    parts = splitting.result()
    assigned = dict(zip(servers, cycle(parts)))  # Any spare servers become replicas.

    trials = {
        server: uploads.put(part._replace(header={**part.header, "dry_run": True}))
        for server, part in assigned.items()
    }
    outcomes = yield from _call_each(trials, deadline)
    _raise_any(outcomes)
    pieces.check_same_rules(upload.name, {server: it.weights for server, it in outcomes.items()})

    requests = {server: uploads.put(part) for server, part in assigned.items()}
    outcomes = yield from _call_each(requests, deadline)
    _raise_any(outcomes, f"{upload.name!r} may be unusable until it is uploaded again")
    stored = [outcomes[server].weights for server in servers[: len(parts)]]
    return pb.PutWeightsResponse(weights=pieces.merge(stored))


def delete(
    request: ControlRequest, servers: Sequence[Endpoint], deadline: float
) -> Steps[pb.DeleteWeightsResponse]:
    outcomes = yield from _call_each(dict.fromkeys(servers, request), deadline)
    if not all(isinstance(outcome, Error) for outcome in outcomes.values()):
        request.may_have_arrived = True  # A retry must not mind that the name is gone.
        outcomes = {server: it for server, it in outcomes.items() if not _is_not_found(it)}
    _raise_any(outcomes)
    return pb.DeleteWeightsResponse()


def _split(upload: Upload, servers: int) -> list[Upload]:
    """Cut a layer into even runs of experts. A weight set stays whole, as a GEMM does."""
    hasher = xxhash.xxh3_128()
    for message in uploads.put_weights(*upload):
        hasher.update(message.chunk or message.SerializeToString(deterministic=True))
    labels = {"digest": hasher.hexdigest(), "servers": servers}
    layer = upload.weights
    if not isinstance(layer, MoELayer):
        return [upload._replace(header=labels)]
    with errors.argument("weights"):
        # Each server checks the input scales, if it is to use them.
        experts = runtime.check_layer(layer, "16bit").down.shape[0]
        count = min(servers, experts)
        bounds = [index * experts // count for index in range(count + 1)]
        layers = [_slice(layer, slice(*run)) for run in pairwise(bounds)] if count > 1 else [layer]
    labels["total_experts"] = layer.first_expert + experts
    return [upload._replace(weights=each, header=labels) for each in layers]


def _slice(layer: MoELayer, run: slice) -> MoELayer:
    """Every piece keeps the whole layer's `input_scale`, so that all of them quantise x alike."""
    names = [*codec.PROJECTIONS, *(f"{name}_bias" for name in codec.PROJECTIONS)]
    held = {name: value for name in names if (value := getattr(layer, name)) is not None}
    if layer.down_input_scale is not None:
        scales = runtime.as_input_scales(layer.down_input_scale, "down_input_scale")
        if len(scales) not in (1, experts := layer.down.shape[0]):
            raise ValueError(f"down_input_scale has {len(scales)} values, not 1 or {experts}")
        held["down_input_scale"] = scales.expand(experts)
    sliced = {name: value[run] for name, value in held.items()}
    return dataclasses.replace(layer, **sliced, first_expert=layer.first_expert + run.start)


def _call_each(
    requests: Mapping[Endpoint, ControlRequest], deadline: float
) -> Steps[dict[Endpoint, Any]]:
    """Return each server's response, or its error."""
    outcomes: dict[Endpoint, Any] = dict.fromkeys(requests)

    def call(server: Endpoint) -> Steps[None]:
        try:
            outcomes[server] = yield from server.call(requests[server], deadline)
        except Error as error:
            outcomes[server] = server.with_address(error)

    yield from gather([call(server) for server in requests])
    return outcomes


def _is_not_found(outcome: object) -> bool:
    return isinstance(outcome, Error) and outcome.code is StatusCode.NOT_FOUND


def _raise_any(outcomes: Mapping[Endpoint, object], consequence: str = "") -> None:
    if failures := [outcome for outcome in outcomes.values() if isinstance(outcome, Error)]:
        error = min(failures, key=_is_not_found)
        raise errors.with_message(error, "; ".join(filter(None, (error.message, consequence))))
