"""The blocking client, and the part that it shares with the async one."""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self, get_args

import torch
from grpc import StatusCode
from torch import Tensor

from fp4serve_client._cluster.connection import connect
from fp4serve_client._connection import Settings
from fp4serve_client._messages import requests, types, uploads
from fp4serve_client._messages.errors import Error, invalid
from fp4serve_client._messages.requests import Activations, Matrix, Request
from fp4serve_client._messages.responses import Response
from fp4serve_client._messages.types import Report, ServerInfo, WeightsInfo
from fp4serve_client._retry import RetryPolicy
from fp4serve_client._transport.auto import Transport
from fp4serve_client._transport.base import PendingCall, Steps, run
from fp4serve_client._transport.credentials import Credentials
from fp4serve_client._transport.unary import ControlRequest
from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_kernels.runtime import describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.addresses import DEFAULT_ADDRESS

TIMEOUT = 60.0

_LONGEST_TIMEOUT = 1e8  # Far longer ones overflow in gRPC, and expire at once.


class BaseClient:
    _may_block: ClassVar[bool]

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        transport: Transport = "auto",
        on_report: Callable[[Report], object] | None = None,
        credentials: Credentials | None = None,
        retry_seconds: float = 60.0,
    ) -> None:
        if credentials is None:
            credentials = Credentials.from_environment()
        if transport not in get_args(Transport):
            raise ValueError(f"transport is {transport!r}, not one of {get_args(Transport)}")
        if not (on_report is None or callable(on_report)):
            raise TypeError(f"on_report must be a function, not {describe(on_report)}")
        if not isinstance(credentials, Credentials):
            raise TypeError(
                f"credentials must be Credentials, not {describe(credentials)}: "
                "a token goes in Credentials(token=...)"
            )
        if not isinstance(retry_seconds, float | Real):
            raise TypeError(f"retry_seconds must be a number, not {describe(retry_seconds)}")
        if not retry_seconds >= 0:
            raise ValueError(f"retry_seconds is {retry_seconds}: it must be 0 or more")
        self._on_report = on_report
        self._retry_seconds = retry_seconds
        self._process = os.getpid()
        self._specs = requests.SpecCache()
        self._connection = connect(address, Settings(transport, credentials, self._may_block))

    def _steps(self, request: Request | ControlRequest, timeout: float | None) -> Steps[Any]:
        """Make a call, and retry it while its server is overloaded or unreachable."""
        if self._process != os.getpid():  # The child would take its parent's responses.
            message = "this client was made before a fork: make one in each process"
            raise Error(StatusCode.FAILED_PRECONDITION, message)
        deadline = _deadline_after(timeout)
        attempt, may_recover = self._connection.attempts(request)
        policy = None
        while True:
            try:
                return (yield from attempt(deadline))
            except Error as error:
                policy = policy or RetryPolicy(deadline, self._retry_seconds)
                when = policy.next_attempt(error, may_recover())
                if when is None:
                    raise
            yield PendingCall(), when

    def _results(self, responses: Sequence[Response]) -> Sequence[Tensor]:
        """Report on each server's response. The first one holds the results of the whole call."""
        if self._on_report:
            for response in responses:
                self._on_report(types.report(response))
        return responses[0].tensors


def _deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    try:
        if math.isnan(timeout):
            raise ValueError("it is NaN")
    except (OverflowError, TypeError, ValueError) as error:
        raise invalid(f"timeout: {error}") from None
    return time.monotonic() + min(float(timeout), _LONGEST_TIMEOUT)


class Client(BaseClient):
    """A connection to a server, or to shards, which threads may share. A failure raises `Error`.

    Timeouts are in seconds, and None waits for ever. Connections are made by the first call.

    Args:
        address: Give "host:port". For shards and replicas, give several in a list or with commas
            between them, or a DNS name that leads to them all.
        transport: It carries compute calls. "auto" is "shared" if the server offers that on this
            host, and otherwise "stream". "unary" is for proxies that cannot carry a stream.
        on_report: Before a compute call returns, this gets a `Report` from each server in it.
        credentials: The default is `Credentials.from_environment()`.
        retry_seconds: For this long, within its timeout, a call is retried while the server is
            overloaded, or has answered before and is unreachable. 0 turns retries off.
    """

    _may_block = True

    def info(self, *, timeout: float | None = TIMEOUT) -> ServerInfo:
        return types.server_info(self._call(ControlRequest("Info", pb.InfoRequest), timeout))

    def list_weights(self, *, timeout: float | None = TIMEOUT) -> list[WeightsInfo]:
        response = self._call(ControlRequest("ListWeights", pb.ListWeightsRequest), timeout)
        return [types.weights_info(weights) for weights in response.weights]

    def put_weights(
        self,
        name: str,
        weights: NVFP4Tensor | MoELayer,
        *,
        bias: Tensor | None = None,
        timeout: float | None = None,
    ) -> WeightsInfo:
        """Make a layer resident, or [E, N, K] weights with a bias [E, N].

        Whatever has the name already is replaced atomically.
        """
        request = ControlRequest("PutWeights", partial(uploads.put_weights, name, weights, bias))
        return types.weights_info(self._call(request, timeout).weights)

    def delete_weights(self, name: str, *, timeout: float | None = TIMEOUT) -> None:
        self._call(ControlRequest("DeleteWeights", partial(uploads.delete_weights, name)), timeout)

    def grouped_gemm(
        self,
        a: Activations,
        weights: NVFP4Tensor | str,
        group_sizes: Sequence[int] | Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        timeout: float | None = TIMEOUT,
    ) -> Tensor:
        """Multiply each group of rows by its expert's weights, transposed.

        Args:
            a: It is [rows, K], sorted by group, in NVFP4, float16 or bfloat16.
            weights: Give a resident name, or [E, N, K] to send with the request.
            group_sizes: These E row counts must add up to the rows.
            out_dtype: It is float16, bfloat16 or float32. The default is the dtype of `out`, then
                that of `a`, and bfloat16 for NVFP4.
            out: It receives the result, and may be strided and on any device.

        Returns:
            The result is `out`, or a new [rows, N] tensor on the device of `a`.
        """
        request = requests.grouped_gemm(a, weights, group_sizes, out_dtype, out, self._specs)
        return self._results(self._call(request, timeout))[0]

    def gemm_batch(
        self,
        pairs: Sequence[tuple[Activations, Matrix]],
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = TIMEOUT,
    ) -> list[Tensor]:
        """Compute a @ b.T for pairs that each have their own M, N and K, in one call.

        Each b is a matrix [N, K] to send, (name, expert), or the name of a single matrix.
        """
        request = requests.gemm_batch(pairs, out_dtype)
        return list(self._results(self._call(request, timeout))) if request.parts else []

    def moe(
        self,
        layer: str,
        x: Activations,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        timeout: float | None = TIMEOUT,
    ) -> Tensor:
        """Compute each token's weighted sum of its experts' outputs.

        Args:
            layer: It names a resident layer.
            x: It is [T, H], in NVFP4, float16 or bfloat16.
            topk_ids: They are [T, k], in int32 or int64. -1 is padding, and adds nothing.
            topk_weights: They are [T, k], in float16, bfloat16 or float32, and are not normalised.
            out_dtype, out: They work as in `grouped_gemm`.

        Returns:
            The result is `out`, or a new [T, H] tensor on the device of `x`.
        """
        request = requests.moe(layer, x, topk_ids, topk_weights, out_dtype, out, self._specs)
        return self._results(self._call(request, timeout))[0]

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, request: Request | ControlRequest, timeout: float | None) -> Any:
        steps = self._steps(request, timeout)
        try:
            return run(steps)
        except Error:
            raise
        except BaseException:  # Ctrl-C can leave a transport in any state.
            self._connection.reset()
            steps.close()
            raise
