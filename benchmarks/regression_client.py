"""The client process of regression.py. It uses only the public API, so any release can run it."""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

import fp4serve_client
from fp4serve_client import AsyncClient, Client, Credentials, Report, Transport

WARM_UP_SECONDS = 0.01  # By its end, the server of the previous burst has stopped polling.
BURST_SECONDS = 0.02


async def burst(call: Callable[[], Any], reports: list[Report], clone: bool) -> list[float]:
    """Return each request's overhead in µs. `call` may be blocking or async."""
    overheads = []
    for seconds in (WARM_UP_SECONDS, BURST_SECONDS):
        overheads.clear()
        stop = time.perf_counter() + seconds
        while (began := time.perf_counter()) < stop:
            result = call()
            if not isinstance(result, (torch.Tensor, list)):
                result = await result
            if clone:
                result = [r.clone() for r in result] if type(result) is list else result.clone()
            del result  # Otherwise only the side that makes no clone would hold two results.
            overheads.append(1e6 * (time.perf_counter() - began - reports.pop().timings.kernel))
    return overheads


async def main(address: str, calls_file: str) -> None:
    """Answer each line of stdin, which names a burst, with that burst's overheads."""
    reports: list[Report] = []

    @cache
    def connect(transport: Transport, is_async: bool) -> Client | AsyncClient:
        kind = AsyncClient if is_async else Client
        return kind(
            address,
            transport=transport,
            on_report=reports.append,
            credentials=Credentials(),
            retry_seconds=0,
        )

    calls = torch.load(calls_file)
    print(fp4serve_client.__file__, flush=True)
    for line in sys.stdin:
        payload, transport, is_async, clone = json.loads(line)
        name, arguments = calls[payload]
        method = getattr(connect(transport, is_async), name)
        overheads = await burst(partial(method, *arguments), reports, clone)
        print(json.dumps(overheads), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    asyncio.run(main(sys.argv[1], sys.argv[2]))
