"""Builds uploads and the other control requests."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fp4serve_client._messages.errors import argument, invalid
from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_kernels.runtime import as_input_scales, describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import CHUNK_BYTES, codec
from fp4serve_proto.wire.memory import host_bytes


class Upload(NamedTuple):
    """It holds the arguments of `put_weights`."""

    name: str
    weights: NVFP4Tensor | MoELayer
    bias: Tensor | None
    revision: str | None
    header: Mapping[str, object] = {}  # An upload to several servers sets more of its fields.


@dataclass
class ControlRequest:
    method: str
    build: Callable[[], object]  # It makes the message, or an upload's messages, for each attempt.
    name: str = ""  # An upload or a deletion changes this name.
    upload: Upload | None = None  # Each server's piece is cut from it.
    may_have_arrived: bool = False  # Only a deletion sets it.


INFO = ControlRequest("Info", pb.InfoRequest)
LIST_WEIGHTS = ControlRequest("ListWeights", pb.ListWeightsRequest)
# A cluster leaves out the names that have a gap or a conflict, where LIST_WEIGHTS would fail.
LIST_COMPLETE_WEIGHTS = ControlRequest("ListWeights", pb.ListWeightsRequest)


def put(upload: Upload) -> ControlRequest:
    return ControlRequest("PutWeights", lambda: put_weights(*upload), upload.name, upload)


def delete(name: str) -> ControlRequest:
    with argument("name"):
        message = pb.DeleteWeightsRequest(name=name)
    return ControlRequest("DeleteWeights", lambda: message, name)


def put_weights(
    name: str,
    weights: NVFP4Tensor | MoELayer,
    bias: Tensor | None,
    revision: str | None = None,
    header: Mapping[str, object] | None = None,
) -> Iterator[pb.PutWeightsRequest]:
    """This is not a generator, so that a bad argument raises here and not in gRPC's thread."""
    with argument("name"):
        first = pb.PutWeightsRequest(header={"name": name, **(header or {})})
    with argument("revision"):
        if not isinstance(revision, str | None):
            raise TypeError(f"expected a string, not {describe(revision)}")
        first.header.revision = revision or ""
    if not isinstance(weights, MoELayer):
        parts = _declare_weights(first.header.weights, weights, bias, "weights", "bias")
    elif bias is None:
        parts = _declare_layer(first.header.layer, weights)
    else:
        raise invalid("bias: a layer holds its own")
    if first.header.dry_run:
        return iter([first])
    chunks = (
        pb.PutWeightsRequest(chunk=bytes(data[start : start + CHUNK_BYTES]))
        for data in map(host_bytes, parts)
        for start in range(0, len(data), CHUNK_BYTES)
    )
    return itertools.chain([first], chunks, [pb.PutWeightsRequest(commit={})])


def _declare_weights(
    header: pb.Weights, weights: NVFP4Tensor, bias: Tensor | None, name: str, bias_name: str
) -> list[Tensor]:
    """Fill in a header, and return the tensors that have to follow it."""
    with argument(name):
        parts = codec.write_header(weights, header.matrices)
    if bias is not None:
        with argument(bias_name):
            parts += codec.write_header(bias, header.bias)
    return list(parts)


def _declare_layer(header: pb.Layer, layer: MoELayer) -> list[Tensor]:
    parts = []
    for name in codec.PROJECTIONS:
        weights, bias = getattr(layer, name), getattr(layer, f"{name}_bias")
        if weights is not None or bias is not None:
            parts += _declare_weights(getattr(header, name), weights, bias, name, f"{name}_bias")
    for name in codec.LAYER_SETTINGS:
        if (value := getattr(layer, name)) is not None:
            with argument(name):
                setattr(header, name, value)
    for name in codec.INPUT_SCALES:
        if (value := getattr(layer, name)) is not None:
            with argument("weights"):
                getattr(header, f"{name}s").extend(as_input_scales(value, name).tolist())
    return parts
