"""Uploads and deletions. The store hears of each before the registry does, one at a time."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import torch

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import heap
from fp4serve_server.errors import field
from fp4serve_server.frontend.admission import Quota
from fp4serve_server.limits import Limits
from fp4serve_server.models.loader import LoadedWeights, WeightLoader
from fp4serve_server.models.registry import Registry
from fp4serve_server.models.store.folder import Store, file_name
from fp4serve_server.models.upload import Upload
from fp4serve_server.observability.call_log import Caller
from fp4serve_server.observability.logs import fields
from fp4serve_server.observability.metrics import Metrics

_Result = TypeVar("_Result")

_RETRY_SECONDS = 0.25

_log = logging.getLogger(__name__)


class Changes:
    def __init__(
        self,
        registry: Registry,
        placement: WeightLoader,
        store: Store | None,
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        self._registry, self._placement, self._store = registry, placement, store
        self._limits, self._turn = limits, asyncio.Lock()
        self._uploads = Quota("uploads", limits.max_uploads, metrics, _RETRY_SECONDS)
        self._bytes = Quota("upload_bytes", limits.max_upload_bytes, metrics, _RETRY_SECONDS)
        metrics.follow_skipped(store.skipped if store else ())

    async def put(
        self, first: pb.PutWeightsRequest, rest: AsyncIterator[bytes], caller: Caller
    ) -> LoadedWeights:
        upload = Upload(first, self._registry, self._limits)
        with self._uploads:
            self._bytes.take(upload.nbytes)
            try:
                upload.begin()
                async for data in rest:
                    await asyncio.to_thread(upload.add, data)  # its pages take a while to fault in
                return await self._in_turn(lambda: self._commit(upload, caller))
            finally:
                self._bytes.give_back(upload.nbytes)
                upload.drop()

    async def delete(self, name: str, caller: Caller) -> None:
        with field("name"):
            self._registry.check_writable(name)
            await self._in_turn(lambda: self._delete(name, caller))

    async def _in_turn(self, change: Callable[[], Awaitable[_Result]]) -> _Result:
        """Once begun it runs to its end, or a caller that left could set the two at odds."""
        async with self._turn:
            running = asyncio.ensure_future(self._then_tidy(change()))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                with contextlib.suppress(Exception):
                    await running
                raise

    async def _then_tidy(self, change: Awaitable[_Result]) -> _Result:
        """Other processes cannot use what torch and the C library keep cached."""
        try:
            return await change
        finally:
            await asyncio.to_thread(torch.cuda.empty_cache)
            await asyncio.to_thread(heap.trim)

    async def _commit(self, upload: Upload, caller: Caller) -> LoadedWeights:
        resident = await asyncio.to_thread(self._make_resident, upload)
        self._registry.put(upload.name, resident)
        event = _fields(
            caller, upload.name, version=resident.version, bytes=resident.weights.nbytes
        )
        _log.info("weights were put", extra=event)
        return resident

    def _make_resident(self, upload: Upload) -> LoadedWeights:
        """The upload's buffer is freed when this returns. No other change can come meanwhile."""
        content = upload.finish()
        with field(upload.path):
            source = self._placement.check(content)
        self._registry.check_room(upload.name, self._placement.bytes_for(source))
        resident = self._placement.load(source)
        if self._store:
            self._store.put(upload.name, content)
        return resident

    async def _delete(self, name: str, caller: Caller) -> None:
        if not (self._store and file_name(name) in self._store.skipped):
            self._registry.get(name)
        if self._store:
            await asyncio.to_thread(self._store.delete, name)
        if name in self._registry:
            self._registry.delete(name)
        _log.info("weights were deleted", extra=_fields(caller, name))


def _fields(caller: Caller, name: str, **more: object) -> dict[str, object]:
    return fields(request_id=caller.request_id, peer=caller.peer, name=name, **more)
