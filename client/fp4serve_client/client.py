"""The blocking client."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import grpc
import torch
from torch import Tensor

from fp4serve_client import records, requests
from fp4serve_client.errors import Error, argument
from fp4serve_client.records import Report, ServerInfo, WeightsInfo
from fp4serve_client.requests import Activations, Matrix
from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_proto import codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub

_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 1e8  # far longer ones overflow in gRPC, and expire at once
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the server's limit is the one that counts
    ("grpc.enable_http_proxy", 0),  # or $https_proxy would capture even loopback calls
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class Client:
    """A connection to one server, which threads may share. A failed call raises `Error`.

    Args:
        address: "host:port". The connection is made by the first call.
        on_report: called, before each compute call returns, with its timings, kernels and
            weight versions.

    Timeouts are in seconds, and None waits for ever.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        on_report: Callable[[Report], object] | None = None,
    ) -> None:
        self._address, self._on_report = address, on_report
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = Fp4ServiceStub(self._channel)

    def info(self, *, timeout: float | None = _TIMEOUT) -> ServerInfo:
        return records.server_info(self._call(self._stub.Info, pb.InfoRequest(), timeout))

    def list_weights(self, *, timeout: float | None = _TIMEOUT) -> list[WeightsInfo]:
        reply = self._call(self._stub.ListWeights, pb.ListWeightsRequest(), timeout)
        return [records.weights_info(weights) for weights in reply.weights]

    def put_weights(
        self,
        name: str,
        w: NVFP4Tensor | MoELayer,
        *,
        bias: Tensor | None = None,
        timeout: float | None = None,
    ) -> WeightsInfo:
        """Make a layer resident, or [E, N, K] weights with a bias [E, N].

        Whatever has the name already is replaced atomically.
        """
        reply = self._call(self._stub.PutWeights, requests.put_weights(name, w, bias), timeout)
        return records.weights_info(reply.weights)

    def delete_weights(self, name: str, *, timeout: float | None = _TIMEOUT) -> None:
        with argument("name"):
            request = pb.DeleteWeightsRequest(name=name)
        self._call(self._stub.DeleteWeights, request, timeout)

    def grouped_gemm(
        self,
        a: Activations,
        weights: NVFP4Tensor | str,
        group_sizes: Sequence[int] | Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = _TIMEOUT,
    ) -> Tensor:
        """Multiply each group of rows by its expert's weights, transposed.

        Args:
            a: [rows, K] sorted by group; NVFP4, float16 or bfloat16.
            weights: a resident name, or [E, N, K] to send with the request.
            group_sizes: E row counts that add up to the rows.
            out_dtype: float16, bfloat16 or float32. By default that of `a`, else bfloat16.

        Returns:
            [rows, N], on the device of `a`.
        """
        request = requests.grouped_gemm(a, weights, group_sizes, out_dtype)
        (out,) = self._compute(self._stub.GroupedGemm, request, timeout)
        return out.to(a.device)

    def gemm_batch(
        self,
        pairs: Sequence[tuple[Activations, Matrix]],
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = _TIMEOUT,
    ) -> list[Tensor]:
        """Compute a @ b.T for pairs that each have their own M, N and K, in one call.

        Each b is a matrix [N, K] to send, (name, expert), or the name of a single matrix.
        """
        with argument("pairs"):
            pairs = list(pairs)
        request = requests.gemm_batch(pairs, out_dtype)
        outs = self._compute(self._stub.GroupedGemm, request, timeout) if pairs else []
        return [out.to(a.device) for out, (a, _) in zip(outs, pairs, strict=True)]

    def moe(
        self,
        layer: str,
        x: Activations,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = _TIMEOUT,
    ) -> Tensor:
        """For each token, the weighted sum of its experts' outputs.

        Args:
            layer: a resident name.
            x: [T, H]; NVFP4, float16 or bfloat16.
            topk_ids: [T, k], int32 or int64. -1 is padding, and adds nothing.
            topk_weights: [T, k], float16, bfloat16 or float32. They are used as they are.
            out_dtype: float16, bfloat16 or float32. By default that of `x`, else bfloat16.

        Returns:
            [T, H], on the device of `x`.
        """
        request = requests.moe(layer, x, topk_ids, topk_weights, out_dtype)
        (out,) = self._compute(self._stub.Moe, request, timeout)
        return out.to(x.device)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _compute(
        self, method: Callable[..., Any], request: object, timeout: float | None
    ) -> list[Tensor]:
        reply = self._call(method, request, timeout)
        if self._on_report:
            self._on_report(records.report(reply))
        return [codec.read_plain(result.out) for result in records.results(reply)]

    def _call(self, method: Callable[..., Any], request: object, timeout: float | None) -> Any:
        with argument("timeout"):
            timeout = None if timeout is None else min(timeout, _LONGEST_TIMEOUT)
        try:
            return method(request, timeout=timeout)
        except ValueError as error:  # the channel is closed
            raise Error(grpc.StatusCode.CANCELLED, str(error)) from None
        except grpc.RpcError as error:
            message = error.details() or ""
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                message = f"no server is answering at {self._address} ({message})"
            raise Error(error.code(), message) from None
