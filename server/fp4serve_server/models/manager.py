"""Puts, deletes and restores weights. The store learns of each change before the registry does."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import torch
from grpc import StatusCode

from fp4serve_kernels import DeviceError, runtime
from fp4serve_server import heap
from fp4serve_server.errors import StartupError
from fp4serve_server.models.loader import HostWeights, LoadedWeights, WeightLoader
from fp4serve_server.models.registry import Registry
from fp4serve_server.models.store.folder import OTHER_STORES, Store, file_name
from fp4serve_server.models.store.format import UnreadableError
from fp4serve_server.observability.call_log import Caller
from fp4serve_server.observability.logs import fields
from fp4serve_server.status import RequestError, field, is_out_of_memory

_Result = TypeVar("_Result")

_log = logging.getLogger(__name__)


class WeightManager:
    reserve: heap.Reserve  # `serve` sets it, before any weights are put or deleted.

    def __init__(self, registry: Registry, loader: WeightLoader, store: Store | None) -> None:
        self.registry = registry
        self.loader = loader
        self.store = store
        self._lock = asyncio.Lock()

    def restore(self) -> None:
        """Load the store. A bad file is skipped, but a good one that is refused stops the start."""
        if not self.store:
            _log.info("there is no store, so a restart will lose uploads")
            return
        files = self.store.found
        for path in files:
            try:
                self._restore_file(self.store, path)
            except UnreadableError as error:
                self.store.skipped.add(path.name)
                event = fields(file=str(path), error=str(error))
                _log.error("a stored file is skipped", extra=event)
            except Exception as error:
                is_refusal = isinstance(error, RequestError | TypeError | ValueError)
                if not (is_refusal or is_out_of_memory(error)):
                    raise
                raise StartupError(
                    f"cannot serve {path.name}, an upload in the store {path.parent}: {error}. "
                    f"To start without it, move that file elsewhere, or {OTHER_STORES}"
                ) from None
            heap.trim()
        skipped = len(self.store.skipped)
        event = fields(folder=str(self.store.folder), loaded=len(files) - skipped, skipped=skipped)
        _log.info("the store is loaded", extra=event)

    async def check_store(self, nbytes: int = 0) -> None:
        """Raise if an upload could not be stored."""
        if self.store:
            await asyncio.to_thread(self.store.check_writable, nbytes)

    async def put(
        self, name: str, read: Callable[[], HostWeights], path: str, caller: Caller
    ) -> LoadedWeights:
        """Serve what `read` returns as `name`. Its faults are blamed on the field at `path`."""

        def load_and_store() -> LoadedWeights:
            weights = read()  # They are read on this thread, so that they are freed on it too.
            loaded = self._load(name, weights, field(path))
            if self.store:
                self.store.put(name, weights)
            return loaded

        async def change() -> LoadedWeights:
            loaded = await asyncio.to_thread(load_and_store)
            self.registry.put(name, loaded)
            event = _event(caller, name, version=loaded.version, bytes=loaded.weights.nbytes)
            _log.info("weights were put", extra=event)
            return loaded

        return await self._apply(name, change)

    async def delete(self, name: str, caller: Caller) -> None:
        async def change() -> None:
            if not (self.store and file_name(name) in self.store.skipped):
                self.registry.get(name)
            if self.store:
                await asyncio.to_thread(self.store.delete, name)
            if name in self.registry:
                self.registry.delete(name)
            _log.info("weights were deleted", extra=_event(caller, name))

        with field("name"):
            self.registry.check_writable(name)
            await self._apply(name, change)

    async def _apply(self, name: str, change: Callable[[], Awaitable[_Result]]) -> _Result:
        """Run changes one at a time, each to its end, so that store and registry always agree."""

        async def change_and_trim() -> _Result:
            old_weights = [self.registry.get(name)] if name in self.registry else []
            try:
                return await change()
            finally:  # Other processes cannot use what torch and the C library keep cached.
                for step in (old_weights.clear, torch.cuda.empty_cache):
                    await asyncio.to_thread(step)
                await self.reserve.refill(should_trim=True)

        async with self._lock:
            running = asyncio.ensure_future(change_and_trim())
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                with contextlib.suppress(Exception):
                    await running
                raise

    def _restore_file(self, store: Store, path: Path) -> None:
        """The host's copy is freed when this returns, before the next file is read."""
        name, weights = store.read(path)
        self.registry.check_writable(name)
        weights = weights._replace(origin=weights.origin._replace(restored=True))
        self.registry.put(name, self._load(name, weights, field()))

    def _load(self, name: str, weights: HostWeights, blame: field) -> LoadedWeights:
        with blame:
            source = self.loader.check(weights.content)
        if isinstance(source, runtime.LayerSource):
            try:
                runtime.available_kernels(self.loader.device, self.loader.kernel).check_layers()
            except DeviceError as error:
                raise RequestError(str(error), StatusCode.FAILED_PRECONDITION) from None
        self.registry.check_room(name, self.loader.device_bytes(source))
        return self.loader.load(source, weights.origin)


def _event(caller: Caller, name: str, **more: object) -> dict[str, object]:
    return fields(request_id=caller.request_id, peer=caller.peer, name=name, **more)
