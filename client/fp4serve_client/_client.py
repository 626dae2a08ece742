"""The blocking client."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from fp4serve_client._base_client import BaseClient
from fp4serve_client._connection import TIMEOUT
from fp4serve_client._messages import records, requests, uploads
from fp4serve_client._messages.records import ServerInfo, WeightsInfo
from fp4serve_client._messages.requests import Activations, Matrix
from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_proto.v1 import fp4serve_pb2 as pb


class Client(BaseClient):
    """A connection to a server, or to shards, which threads may share. A failure raises `Error`.

    Args:
        address: "host:port". For shards and replicas, several, in a list or with commas between,
            or a DNS name that leads to them all. Connections are made by the first call.
        transport: for compute calls. "auto" is "shared" if the server offers that on this host,
            and otherwise "stream". "unary" is for proxies that cannot carry a stream.
        on_report: called, before each compute call returns, with its timings, kernels and
            weight versions: once for each shard that had a part in it.
        credentials: a token, TLS, or both. By default, `Credentials.from_environment()`.
        retry_seconds: for how long, within its timeout, a call is sent again while the server is
            busy, or has answered before and is now unavailable. 0 sends each call once.

    Timeouts are in seconds, and None waits for ever.
    """

    def info(self, *, timeout: float | None = TIMEOUT) -> ServerInfo:
        return records.server_info(self._connection.ask("Info", pb.InfoRequest, timeout))

    def list_weights(self, *, timeout: float | None = TIMEOUT) -> list[WeightsInfo]:
        reply = self._connection.ask("ListWeights", pb.ListWeightsRequest, timeout)
        return [records.weights_info(weights) for weights in reply.weights]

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
        reply = self._connection.ask(
            "PutWeights", partial(uploads.put_weights, name, weights, bias), timeout
        )
        return records.weights_info(reply.weights)

    def delete_weights(self, name: str, *, timeout: float | None = TIMEOUT) -> None:
        self._connection.ask("DeleteWeights", partial(uploads.delete_weights, name), timeout)

    def grouped_gemm(
        self,
        a: Activations,
        weights: NVFP4Tensor | str,
        group_sizes: Sequence[int] | Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = TIMEOUT,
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
        return self._connection.compute(request, timeout)[0]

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
        return self._connection.compute(request, timeout) if request.parts else []

    def moe(
        self,
        layer: str,
        x: Activations,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = TIMEOUT,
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
        return self._connection.compute(request, timeout)[0]

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
