"""Gathers the chunks of an upload in host memory, where they can harm nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from grpc import StatusCode

from fp4serve_kernels import MoELayer
from fp4serve_kernels.runtime import check_weight_shape, combine_input_scales
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import codec
from fp4serve_server import heap
from fp4serve_server.frontend.parsing import parse_in_place
from fp4serve_server.limits import Limits
from fp4serve_server.models.loader import LABELS, HostWeights, Origin, Projection
from fp4serve_server.models.registry import Registry, check_name
from fp4serve_server.status import RequestError, field


class Upload:
    def __init__(self, first: pb.PutWeightsRequest, registry: Registry, limits: Limits) -> None:
        """Check the header, so that a bad upload is refused before any chunk is read."""
        if not first.HasField("header"):
            raise RequestError("header: an upload must start with one")
        self._header = first.header
        self.name = first.header.name
        with field("header.name"):
            registry.check_writable(self.name)
        for label in ("revision", "digest"):
            if text := getattr(first.header, label):
                with field(f"header.{label}"):
                    check_name(text, label)

        self.path = f"header.{first.header.WhichOneof('content') or 'weights'}"
        self._sizes: list[int] = []
        for path, weights in self._declared():
            with field(path):
                self._sizes += _declared_sizes(weights)
        total = sum(self._sizes)
        if total > limits.max_upload_bytes:
            shapes = " and ".join(str(list(each.matrices.shape)) for _, each in self._declared())
            raise RequestError(
                f"{self.path}: shape {shapes} takes {total} bytes, "
                f"over the limit of {limits.max_upload_bytes}: raise --max-upload-bytes",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        registry.check_room(self.name, total)
        self.nbytes = total
        self._received = 0
        self._committed = False

    def activations(self, asked: str) -> str | None:
        """Check a layer's input scales, and say which activations it would run with."""
        if not self._header.HasField("layer"):
            return None
        experts, _, _ = check_weight_shape(tuple(self._header.layer.up.matrices.shape))
        with field(self.path):
            scales = combine_input_scales(_input_scales(self._header.layer), experts, asked)
        return "16bit" if scales is None else "fp4"

    def __enter__(self) -> None:
        # It occupies memory only as it is written, and unlike numpy's is freed without the GIL.
        self._buffer = torch.empty(self.nbytes, dtype=torch.uint8).numpy()

    def __exit__(self, *exception: object) -> None:
        """Free the buffer, which the traceback of a refusal would keep."""
        references: list[object] = [self._buffer]
        self._buffer = np.empty(0, np.uint8)
        heap.free_on_thread(references)

    def add(self, data: bytes) -> None:
        request, read_bytes = parse_in_place(pb.PutWeightsRequest, data)
        if self._committed:
            raise RequestError("commit: it must be the last message")
        if request.HasField("commit"):
            self._committed = True
            return
        if not request.HasField("chunk"):
            raise RequestError("chunk: every message between header and commit must hold one")
        chunk = np.frombuffer(read_bytes(request.chunk), np.uint8)
        start = self._received
        self._received += len(chunk)
        if self._received > len(self._buffer):
            raise self._wrong_length()
        self._buffer[start : self._received] = chunk

    def finish(self) -> HostWeights:
        if self._received != len(self._buffer):
            raise self._wrong_length()
        if not self._committed:
            raise RequestError("commit: the stream ended without one")
        parts = iter(np.split(self._buffer, np.cumsum(self._sizes)))
        self._buffer = np.empty(0, np.uint8)  # It is then freed with the parts, on this thread.
        received = []
        for path, weights in self._declared():
            with field(path):
                received.append(_assemble(weights, parts))
        header = self._header
        content = _layer(header.layer, received) if header.HasField("layer") else received[0]
        return HostWeights(content, Origin(**{label: getattr(header, label) for label in LABELS}))

    def _declared(self) -> list[tuple[str, pb.Weights]]:
        """List the projections in the order that their bytes come, each with its field's path."""
        if not self._header.HasField("layer"):
            return [(self.path, self._header.weights)]
        layer = self._header.layer
        names = codec.PROJECTIONS if layer.HasField("gate") else codec.PROJECTIONS[1:]
        return [(f"{self.path}.{name}", getattr(layer, name)) for name in names]

    def _wrong_length(self) -> RequestError:
        return RequestError(
            f"chunk: {self._received} bytes were sent, but the header declares {len(self._buffer)}"
        )


def _declared_sizes(weights: pb.Weights) -> list[int]:
    with field("matrices"):
        size = _declared_size(weights.matrices)
        if weights.matrices.dtype != pb.DTYPE_NVFP4:
            dtype = pb.Dtype.Name(weights.matrices.dtype)
            raise ValueError(f"dtype is {dtype}, but weights must be NVFP4: see quantize()")
        check_weight_shape(tuple(weights.matrices.shape))
    with field("bias"):
        return [size, _declared_size(weights.bias)] if weights.HasField("bias") else [size]


def _declared_size(header: pb.Tensor) -> int:
    if header.data or header.scales:
        raise ValueError("data and scales must be empty here, and sent as chunks")
    return sum(codec.validate_header(header)[1:])


def _assemble(weights: pb.Weights, parts: Iterator[np.ndarray]) -> Projection:
    with field("matrices"):
        matrices = codec.read_tensor(weights.matrices, next(parts).data)
    if not weights.HasField("bias"):
        return Projection(matrices, None)
    with field("bias"):
        aligned = next(parts).copy()
        return Projection(matrices, codec.read_tensor(weights.bias, aligned.data))


def _layer(header: pb.Layer, received: list[Projection]) -> MoELayer:
    given: dict[str, Any] = {name: getattr(header, name) for name in codec.LAYER_SETTINGS}
    given |= {name: None for name in ("limit", "alpha") if not header.HasField(name)}
    for name, (matrices, bias) in zip(codec.PROJECTIONS[-len(received) :], received, strict=True):
        given |= {name: matrices, f"{name}_bias": bias}
    given |= _input_scales(header)
    return MoELayer(**given)


def _input_scales(header: pb.Layer) -> dict[str, torch.Tensor]:
    sent = {name: list(getattr(header, f"{name}s")) for name in codec.INPUT_SCALES}
    return {name: torch.tensor(it, dtype=torch.float32) for name, it in sent.items() if it}
