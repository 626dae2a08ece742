"""The client for asyncio."""

import asyncio
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fp4serve_client._client import TIMEOUT, BaseClient
from fp4serve_client._messages import requests, types, uploads
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.requests import Activations, Matrix, Request
from fp4serve_client._messages.types import ServerInfo, WeightsInfo
from fp4serve_client._transport.base import PendingCall, seconds_left
from fp4serve_client._transport.unary import ControlRequest
from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_proto.v1 import fp4serve_pb2 as pb


class AsyncClient(BaseClient):
    """Has the methods of `Client` as coroutines, for one event loop at a time.

    Calls that overlap are pipelined, and cancelling a task cancels its call. Leave a call's
    tensors unchanged until it has returned.
    """

    _may_block = False

    async def info(self, *, timeout: float | None = TIMEOUT) -> ServerInfo:
        return types.server_info(await self._call(ControlRequest("Info", pb.InfoRequest), timeout))

    async def list_weights(self, *, timeout: float | None = TIMEOUT) -> list[WeightsInfo]:
        response = await self._call(ControlRequest("ListWeights", pb.ListWeightsRequest), timeout)
        return [types.weights_info(weights) for weights in response.weights]

    async def put_weights(
        self,
        name: str,
        weights: NVFP4Tensor | MoELayer,
        *,
        bias: Tensor | None = None,
        timeout: float | None = None,
    ) -> WeightsInfo:
        request = ControlRequest("PutWeights", partial(uploads.put_weights, name, weights, bias))
        return types.weights_info((await self._call(request, timeout)).weights)

    async def delete_weights(self, name: str, *, timeout: float | None = TIMEOUT) -> None:
        request = ControlRequest("DeleteWeights", partial(uploads.delete_weights, name))
        await self._call(request, timeout)

    async def grouped_gemm(
        self,
        a: Activations,
        weights: NVFP4Tensor | str,
        group_sizes: Sequence[int] | Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        timeout: float | None = TIMEOUT,
    ) -> Tensor:
        request = requests.grouped_gemm(a, weights, group_sizes, out_dtype, out, self._specs)
        return self._results(await self._call(request, timeout))[0]

    async def gemm_batch(
        self,
        pairs: Sequence[tuple[Activations, Matrix]],
        *,
        out_dtype: torch.dtype | None = None,
        timeout: float | None = TIMEOUT,
    ) -> list[Tensor]:
        request = requests.gemm_batch(pairs, out_dtype)
        return list(self._results(await self._call(request, timeout))) if request.parts else []

    async def moe(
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
        request = requests.moe(layer, x, topk_ids, topk_weights, out_dtype, out, self._specs)
        return self._results(await self._call(request, timeout))[0]

    async def close(self) -> None:
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, request: Request | ControlRequest, timeout: float | None) -> Any:
        steps = self._steps(request, timeout)
        try:
            while True:
                pending, until = next(steps)
                if pending.outcome is None:
                    await _wait(pending, until)
        except StopIteration as stop:
            return stop.value
        except (Error, asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException:  # Ctrl-C can leave a transport in any state.
            self._connection.reset()
            raise
        finally:
            steps.close()


async def _wait(pending: PendingCall[Any], until: float) -> None:
    loop = asyncio.get_running_loop()
    loop_thread = threading.get_ident()
    woken = loop.create_future()

    def resume() -> None:
        if not woken.done():
            woken.set_result(None)

    def wake() -> None:
        if threading.get_ident() == loop_thread:
            resume()
        else:
            loop.call_soon_threadsafe(resume)

    seconds = seconds_left(until)
    timer = loop.call_later(seconds, resume) if seconds else None
    pending.waiters.add(wake)
    pending.watch(loop, True)
    try:
        if pending.outcome is None:
            await woken
    finally:
        pending.watch(loop, False)
        pending.waiters.discard(wake)
        if timer:
            timer.cancel()
