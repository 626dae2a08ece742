"""Puts a server together, and runs it until it is told to stop or its device fails."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import threading
from typing import NamedTuple

import grpc

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import process
from fp4serve_server.address import Address
from fp4serve_server.engine.engine import Engine
from fp4serve_server.engine.watchdog import FAULT_EXIT_STATUS
from fp4serve_server.frontend.auth import Authenticator
from fp4serve_server.frontend.buffers import PinnedPool
from fp4serve_server.frontend.grpc.control import ControlCalls, describe_server
from fp4serve_server.frontend.grpc.handlers import SERVICE, GrpcHandlers
from fp4serve_server.frontend.grpc.health import HealthService
from fp4serve_server.frontend.grpc.server import GrpcServer
from fp4serve_server.frontend.handler import RequestHandler
from fp4serve_server.frontend.shm.listener import ShmListener
from fp4serve_server.limits import Limits, Tuning
from fp4serve_server.models.manager import WeightManager
from fp4serve_server.observability import logs
from fp4serve_server.observability.http import MetricsServer
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import DEVICE_FAILED, STOPPING

_GRACE_SECONDS, _EXIT_SECONDS = 8, 9  # Docker kills a container after 10.
_LINGER_SECONDS = 1  # After a fault, health checks and callers should hear of it from us.
_UNWIND_SECONDS = _SCRAPE_WAIT_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Listeners(NamedTuple):
    address: Address
    tls: grpc.ServerCredentials | None
    auth: Authenticator
    http: MetricsServer
    shm_socket: socket.socket | None


async def serve(
    listeners: Listeners,
    weights: WeightManager,
    model: pb.Model | None,
    limits: Limits,
    tuning: Tuning,
) -> None:
    process.tune(weights.loader.device)
    await _Server(listeners, weights, model, limits, tuning).run()


class _Server:
    def __init__(
        self,
        listeners: Listeners,
        weights: WeightManager,
        model: pb.Model | None,
        limits: Limits,
        tuning: Tuning,
    ) -> None:
        address, tls, auth, http, shm_socket = listeners
        device = weights.loader.device
        self._auth = auth
        self._http = http
        self._loop = asyncio.get_running_loop()
        self._ending = asyncio.Event()
        socket_path = shm_socket.getsockname() if shm_socket else ""
        self._info = describe_server(weights.loader, limits, socket_path, model)

        metrics = Metrics(http.registry, self._info)
        metrics.skipped_files.set_function(
            lambda: len(weights.store.skipped if weights.store else ())
        )
        weights.registry.subscribe(
            lambda loaded: metrics.set_resident({name: w.weights for name, w in loaded.items()})
        )
        http.expert_counts = metrics.layers.expert_counts
        http.before_scrape = self._wait_for_loop

        self._engine = engine = Engine(weights.loader, limits, tuning, metrics)
        pool = PinnedPool(device, tuning.pinned_bytes)
        handler = RequestHandler(engine, weights.registry, pool, limits, tuning.batching, metrics)
        control = ControlCalls(self._info, weights, auth, limits, metrics)
        handlers = GrpcHandlers(control, handler, auth, engine.watchdog.device_has_failed)
        self._grpc = GrpcServer(
            address, tls, handlers, HealthService(("", SERVICE), metrics), limits
        )
        self._frontends: list[GrpcServer | ShmListener] = [self._grpc]
        if shm_socket:
            greeting = pb.Greeting(region_bytes=tuning.region_bytes, busy_poll=tuning.busy_poll)
            greeting.instance = self._info.instance
            self._frontends.insert(0, ShmListener(shm_socket, greeting, device, handler, auth))

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._ending.set)
        gc.freeze()  # Each full collection would otherwise walk all of torch, for tens of ms.
        for frontend in self._frontends:
            await frontend.start()
        reloading = asyncio.create_task(self._auth.watch_files(self._drain_revoked))
        watchdog = self._engine.watchdog
        with contextlib.closing(self._engine), watchdog.running(self._on_fault):
            self._announce()
            await self._ending.wait()
            reloading.cancel()
            await (self._exit_after_fault() if watchdog.fault else self._drain())
        if watchdog.fault:
            process.exit_now(FAULT_EXIT_STATUS)

    def _announce(self) -> None:
        self._http.ready = True
        address = str(self._grpc.address)
        device = self._info.device_name
        url = f"http://{self._http.address}/metrics"
        _log.info("serving", extra=logs.fields(address=address, device=device, metrics=url))
        logs.flush()
        print(f"Serving on {address} with {device}; metrics at {url}", flush=True)

    def _drain_revoked(self) -> None:
        for frontend in self._frontends:
            frontend.drain_revoked()

    def _on_fault(self) -> None:
        self._http.alive = False
        self._loop.call_soon_threadsafe(self._engine.fail_all)
        self._loop.call_soon_threadsafe(self._ending.set)

    def _wait_for_loop(self) -> None:
        """Let the loop count the calls it has just answered, which a scraping caller expects."""
        counted = threading.Event()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._loop.call_soon, counted.set)
            counted.wait(_SCRAPE_WAIT_SECONDS)

    async def _drain(self) -> None:
        _log.info("stopping")
        self._http.ready = False
        process.exit_within(_EXIT_SECONDS, 0)
        for frontend in self._frontends:
            frontend.refuse(STOPPING)
        await asyncio.gather(*(frontend.stop(_GRACE_SECONDS) for frontend in self._frontends))
        # gRPC logs a traceback for each cancelled handler that is still alive when the loop closes.
        if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(unwinding, timeout=_UNWIND_SECONDS)

    async def _exit_after_fault(self) -> None:
        """Calls that are on the device cannot be answered, so they end with their connections."""
        for frontend in self._frontends:
            frontend.refuse(DEVICE_FAILED)
        await asyncio.sleep(_LINGER_SECONDS)
        process.exit_now(FAULT_EXIT_STATUS)
