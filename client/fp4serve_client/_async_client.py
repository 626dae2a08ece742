"""The client for asyncio."""

import asyncio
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


class AsyncClient(BaseClient):
    """`Client`'s methods as coroutines, for one event loop at a time.

    Calls that overlap are pipelined, and cancelling a task cancels its call. Leave a call's
    tensors unchanged until it has returned.
    """

    async def info(self, *, timeout: float | None = TIMEOUT) -> ServerInfo:
        reply = await self._connection.ask_async("Info", pb.InfoRequest, timeout)
        return records.server_info(reply)

    async def list_weights(self, *, timeout: float | None = TIMEOUT) -> list[WeightsInfo]:
        reply = await self._connection.ask_async("ListWeights", pb.ListWeightsRequest, timeout)
        return [records.weights_info(weights) for weights in reply.weights]

    async def put_weights(
        self,
        name: str,
        weights: NVFP4Tensor | MoELayer,
        *,
        bias: Tensor | None = None,
        timeout: float | None = None,
    ) -> WeightsInfo:
        messages = partial(uploads.put_weights, name, weights, bias)
        reply = await self._connection.ask_async("PutWeights", messages, timeout)
        return records.weights_info(reply.weights)

    async def delete_weights(self, name: str, *, timeout: float | None = TIMEOUT) -> None:
        await self._connection.ask_async(
            "DeleteWeights", partial(uploads.delete_weights, name), timeout
        )

    async def grouped_gemm(
        self,
        a: Activations,
        weights: NVFP4Tensor | str,
        group_sizes: Sequence[int] | Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = TIMEOUT,
    ) -> Tensor:
        request = requests.grouped_gemm(a, weights, group_sizes, out_dtype)
        return (await self._connection.compute_async(request, timeout))[0]

    async def gemm_batch(
        self,
        pairs: Sequence[tuple[Activations, Matrix]],
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = TIMEOUT,
    ) -> list[Tensor]:
        request = requests.gemm_batch(pairs, out_dtype)
        return await self._connection.compute_async(request, timeout) if request.parts else []

    async def moe(
        self,
        layer: str,
        x: Activations,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = TIMEOUT,
    ) -> Tensor:
        request = requests.moe(layer, x, topk_ids, topk_weights, out_dtype)
        return (await self._connection.compute_async(request, timeout))[0]

    async def close(self) -> None:
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
