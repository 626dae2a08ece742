"""Gathering the chunks of an upload in host memory, where they can harm nothing."""

import numpy as np
import torch
from grpc import StatusCode

from fp4serve_kernels.resident import WeightSet, check_weight_shape, check_weights
from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.errors import RequestError, field
from fp4serve_server.limits import Limits
from fp4serve_server.registry import check_name


class Upload:
    def __init__(self, first: pb.PutWeightsRequest, limits: Limits) -> None:
        """Refuses what it can before any chunk is read."""
        if not first.HasField("header"):
            raise RequestError("header: an upload must start with one")
        self.name, self._weights = first.header.name, first.header.weights
        with field("header.name"):
            check_name(self.name)
        with field("header.weights.matrices"):
            self._sizes = _declared_sizes(self._weights.matrices)
            if self._weights.matrices.dtype != pb.DTYPE_NVFP4:
                dtype = pb.Dtype.Name(self._weights.matrices.dtype)
                raise ValueError(f"dtype is {dtype}, but weights must be NVFP4: see quantize()")
            check_weight_shape(tuple(self._weights.matrices.shape))
        if self._weights.HasField("bias"):
            with field("header.weights.bias"):
                self._sizes += _declared_sizes(self._weights.bias)

        if (total := sum(self._sizes)) > limits.max_upload_bytes:
            raise RequestError(
                f"header.weights: shape {list(self._weights.matrices.shape)} takes {total} bytes, "
                f"over the limit of {limits.max_upload_bytes}: raise --max-upload-bytes",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        self._buffer = np.empty(total, np.uint8)  # occupies memory only as it is written
        self._received = 0
        self._committed = False

    def add(self, request: pb.PutWeightsRequest) -> None:
        if self._committed:
            raise RequestError("commit: it must be the last message")
        if request.HasField("commit"):
            self._committed = True
            return
        if not request.HasField("chunk"):
            raise RequestError("chunk: every message between header and commit must hold one")
        chunk = np.frombuffer(request.chunk, np.uint8)
        start, self._received = self._received, self._received + len(chunk)
        if self._received > len(self._buffer):
            raise self._wrong_length()
        self._buffer[start : self._received] = chunk

    def finish(self) -> WeightSet:
        """Reads every scale, so it is no job for the event loop."""
        if self._received != len(self._buffer):
            raise self._wrong_length()
        if not self._committed:
            raise RequestError("commit: the stream ended without one")
        codes, scales, *rest = torch.from_numpy(self._buffer).split(self._sizes)
        with field("header.weights"):
            with field("matrices"):
                matrices = codec.assemble(self._weights.matrices, (codes, scales))
            with field("bias"):
                aligned = [part.clone() for part in rest]
                bias = codec.assemble(self._weights.bias, aligned) if rest else None
            return check_weights(matrices, bias)

    def _wrong_length(self) -> RequestError:
        return RequestError(
            f"chunk: {self._received} bytes were sent, but the header declares {len(self._buffer)}"
        )


def _declared_sizes(header: pb.Tensor) -> list[int]:
    if header.data or header.scales:
        raise ValueError("data and scales must be empty here, and sent as chunks")
    return list(codec.part_sizes(header))
