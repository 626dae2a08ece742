"""Putting a server together, and running it until it is told to stop or its device fails."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple

import grpc

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import process
from fp4serve_server.address import Address
from fp4serve_server.calls.buffers import Pool
from fp4serve_server.engine.engine import Worker
from fp4serve_server.engine.executor import Device
from fp4serve_server.engine.watchdog import FAULT_STATUS, Watchdog
from fp4serve_server.frontend.admission import Admission
from fp4serve_server.frontend.auth import Access
from fp4serve_server.frontend.grpc.handlers import SERVICE, Routes
from fp4serve_server.frontend.grpc.health import Health
from fp4serve_server.frontend.grpc.server import RpcServer
from fp4serve_server.frontend.grpc.service import Service, describe
from fp4serve_server.frontend.handler import Compute
from fp4serve_server.frontend.shm.listener import SharedServer
from fp4serve_server.frontend.validation import Decoder
from fp4serve_server.limits import Limits, Tuning
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.models.manager import Changes
from fp4serve_server.models.registry import Registry
from fp4serve_server.models.store.folder import Store
from fp4serve_server.observability import logs
from fp4serve_server.observability.http import MetricsServer
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import BROKEN, STOPPING

_GRACE_SECONDS, _EXIT_SECONDS = 8, 9  # Docker kills after 10
_LINGER_SECONDS = 1  # after a fault, so that health checks and callers hear of it from us
_UNWIND_SECONDS = _TURN_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Endpoints(NamedTuple):
    address: Address
    tls: grpc.ServerCredentials | None
    access: Access
    monitor: MetricsServer
    same_host: socket.socket | None


class Holdings(NamedTuple):
    placement: WeightLoader
    registry: Registry
    store: Store | None
    model: pb.Model | None


async def serve(endpoints: Endpoints, holdings: Holdings, limits: Limits, tuning: Tuning) -> None:
    process.tune(holdings.placement.device)
    app = _App(endpoints, holdings, limits, tuning)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, app.ending.set)
    await app.run()


class _App:
    def __init__(
        self, endpoints: Endpoints, holdings: Holdings, limits: Limits, tuning: Tuning
    ) -> None:
        address, tls, self._access, self._monitor, same_host = endpoints
        placement, registry, _, model = holdings
        self._loop, self.ending = asyncio.get_running_loop(), asyncio.Event()
        socket_path = same_host.getsockname() if same_host else ""
        self._info = describe(placement, limits, socket_path, model)
        metrics = self._make_metrics(holdings)

        device = Device(placement, limits, tuning, metrics)
        self._watchdog = Watchdog(device, tuning.hang_seconds, self._on_fault)
        self._worker = Worker(device, self._watchdog.is_broken, limits, tuning, metrics)
        compute = Compute(
            Decoder(registry, limits, tuning.batching),
            Admission(limits.max_inflight_bytes, metrics),
            self._worker,
            Pool(placement.device, tuning.pinned_bytes),
            limits,
        )
        registry.follow(lambda _: compute.forms.clear())

        changes = Changes(registry, placement, holdings.store, limits, metrics)
        service = Service(self._info, registry, changes, self._access)
        routes = Routes(service, compute, self._access, self._watchdog.is_broken, metrics)
        self._rpc = RpcServer(address, tls, routes, Health(("", SERVICE), metrics), limits)
        self._servers: Sequence[RpcServer | SharedServer] = [self._rpc]
        if same_host:
            greeting = pb.Greeting(region_bytes=tuning.region_bytes, busy_poll=tuning.busy_poll)
            greeting.instance = self._info.instance
            shared = SharedServer(
                same_host, greeting, placement.device, compute, self._access, metrics
            )
            self._servers = [shared, self._rpc]

    async def run(self) -> None:
        gc.freeze()  # or each full collection would walk all of torch, for tens of milliseconds
        for server in self._servers:
            await server.start()
        following = asyncio.create_task(self._access.follow_files(self._end_revoked))
        with contextlib.closing(self._worker), self._watchdog.watching(self._worker.waiting_for):
            self._announce()
            await self.ending.wait()
            following.cancel()
            await (self._give_up() if self._watchdog.fault else self._drain())
        if self._watchdog.fault:
            process.exit_now(FAULT_STATUS)

    def _make_metrics(self, holdings: Holdings) -> Metrics:
        metrics = Metrics(self._monitor.registry)
        metrics.declare_server(self._info)
        metrics.follow_memory(holdings.placement.device)
        holdings.registry.follow(metrics.set_resident)
        self._monitor.expert_counts = metrics.layers.expert_counts
        self._monitor.before_scrape = functools.partial(_wait_for_turn, self._loop)
        return metrics

    def _announce(self) -> None:
        self._monitor.ready, name = True, self._info.device_name
        address, url = str(self._rpc.address), f"http://{self._monitor.address}/metrics"
        _log.info("serving", extra=logs.fields(address=address, device=name, metrics=url))
        logs.flush()
        print(f"Serving on {address} with {name}; metrics at {url}", flush=True)

    def _end_revoked(self) -> None:
        for server in self._servers:
            server.end_revoked()

    def _on_fault(self) -> None:
        """On any thread."""
        self._monitor.alive = False
        self._loop.call_soon_threadsafe(self._worker.give_up)
        self._loop.call_soon_threadsafe(self.ending.set)

    async def _drain(self) -> None:
        _log.info("stopping")
        self._monitor.ready = False
        process.exit_within(_EXIT_SECONDS, 0)
        for server in self._servers:
            server.refuse(STOPPING)
        await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in self._servers))
        # gRPC logs a traceback for each cancelled handler that the loop's closing finds alive.
        if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(unwinding, timeout=_UNWIND_SECONDS)

    async def _give_up(self) -> None:
        """Calls that are on the device cannot be answered, so they end with their connections."""
        for server in self._servers:
            server.refuse(BROKEN)
        await asyncio.sleep(_LINGER_SECONDS)
        process.exit_now(FAULT_STATUS)


def _wait_for_turn(loop: asyncio.AbstractEventLoop) -> None:
    """Calls are counted just after they are answered, and a caller that scrapes expects its own."""
    turned = threading.Event()
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(loop.call_soon, turned.set)  # behind what this turn queues
        turned.wait(_TURN_SECONDS)
