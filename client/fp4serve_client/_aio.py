"""The client for asyncio."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Self

from fp4serve_client import _client
from fp4serve_client._client import BaseClient, Method, P
from fp4serve_client._messages import Error
from fp4serve_client._transport.base import LONGEST_TIMEOUT, PendingCall, T, seconds_left


def _async(call: Method[P, T]) -> Callable[Concatenate[BaseClient, P], Coroutine[Any, Any, T]]:
    @wraps(call)
    async def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps = call(self, *args, **kwargs)
        try:
            while True:
                await _wait(*next(steps))
        except StopIteration as stop:
            result: T = stop.value
            return result
        except (Error, asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException:
            self._connection.reset()
            raise
        finally:
            steps.close()

    return method


async def _wait(pending: PendingCall[Any], until: float) -> None:
    if pending.outcome is not None:
        return
    loop = asyncio.get_running_loop()
    loop_thread = threading.get_ident()
    woken = asyncio.Event()

    def wake() -> None:
        if threading.get_ident() == loop_thread:
            woken.set()
        else:
            loop.call_soon_threadsafe(woken.set)

    timer = loop.call_later(seconds_left(until) or LONGEST_TIMEOUT, woken.set)
    pending.waiters.add(wake)
    pending.watch(loop, True)
    try:
        if pending.outcome is None:
            await woken.wait()
    finally:
        pending.watch(loop, False)
        pending.waiters.discard(wake)
        timer.cancel()


class AsyncClient(BaseClient):
    """Has the methods of `Client` as coroutines, for one event loop at a time.

    Cancelling a task cancels its call. Leave a call's tensors unchanged until it has returned.
    """

    _may_block = False

    info = _async(_client.info)
    list_weights = _async(_client.list_weights)
    put_weights = _async(_client.put_weights)
    delete_weights = _async(_client.delete_weights)
    grouped_gemm = _async(_client.grouped_gemm)
    gemm_batch = _async(_client.gemm_batch)
    moe = _async(_client.moe)
    bind = _async(_client.bind)

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
