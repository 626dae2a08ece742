"""Puts a server together, and runs it until it is told to stop or its device fails."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import threading
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import grpc

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server import heap, process
from fp4serve_server.address import Address
from fp4serve_server.engine.engine import Engine
from fp4serve_server.engine.watchdog import FAULT_EXIT_STATUS
from fp4serve_server.frontend.auth import Authenticator
from fp4serve_server.frontend.buffers import PinnedPool
from fp4serve_server.frontend.grpc.control import ControlCalls, describe_server
from fp4serve_server.frontend.grpc.handlers import SERVICE, GrpcHandlers
from fp4serve_server.frontend.grpc.health import HealthService
from fp4serve_server.frontend.grpc.server import bind_server
from fp4serve_server.frontend.handler import RequestHandler
from fp4serve_server.frontend.mailbox.listener import MailboxListener
from fp4serve_server.frontend.session import OpenSessions
from fp4serve_server.frontend.shm.listener import ShmListener
from fp4serve_server.frontend.unix import UnixListener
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
    address: Address  # Its port is not 0.
    tls: grpc.ServerCredentials | None
    auth: Authenticator
    http: MetricsServer
    unix_sockets: Sequence[
        socket.socket
    ]  # There is none, or one for regions and one for mailboxes.


async def serve(
    listeners: Listeners,
    weights: WeightManager,
    model: pb.Model | None,
    limits: Limits,
    tuning: Tuning,
) -> None:
    address, tls, auth, http, unix_sockets = listeners
    device = weights.loader.device
    process.tune(device)
    reserve = weights.reserve = heap.Reserve(limits.max_message_bytes)
    socket_path, mailbox_path = [each.getsockname() for each in unix_sockets] or ("", "")
    info = describe_server(weights.loader, limits, socket_path, model)
    info.mailbox_path = mailbox_path
    metrics = _export_metrics(http, info, weights)

    engine = Engine(weights.loader, limits, tuning, metrics)
    pool = PinnedPool(device, tuning.pinned_bytes)
    handler = RequestHandler(engine, weights.registry, pool, limits, metrics)
    sessions = OpenSessions(auth)
    control = ControlCalls(info, weights, auth, limits, metrics)
    handlers = GrpcHandlers(control, handler, sessions, reserve, engine.watchdog.device_has_failed)
    health = HealthService(("", SERVICE), metrics)
    server = bind_server(address, tls, [*handlers.services(), health.service()], limits)
    greeting = pb.Greeting(
        instance=info.instance, region_bytes=tuning.region_bytes, busy_poll=tuning.busy_poll
    )
    unix = [
        kind(bound, greeting, device, handler, sessions)
        for kind, bound in zip((ShmListener, MailboxListener), unix_sockets, strict=False)
    ]
    metrics.shared_regions.set_function(lambda: sum(len(each.clients) for each in unix))

    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, health.stopping.set)

    def on_fault() -> None:
        http.alive = False
        loop.call_soon_threadsafe(engine.fail_all)
        loop.call_soon_threadsafe(health.stopping.set)

    gc.freeze()  # Each full collection would otherwise walk all of torch, for tens of ms.
    await reserve.refill(should_trim=True)
    await server.start()
    reloading = asyncio.create_task(auth.watch_files(sessions.drain_revoked))
    with contextlib.closing(engine), engine.watchdog.running(on_fault):
        _announce(address, info.device_name, http)
        await health.stopping.wait()
        reloading.cancel()
        http.ready = False
        sessions.drain(DEVICE_FAILED if engine.watchdog.fault else STOPPING)
        for listener in unix:
            listener.stop_listening()
        if engine.watchdog.fault:  # Calls that are on the device will end with their connections.
            await asyncio.sleep(_LINGER_SECONDS)
            process.exit_now(FAULT_EXIT_STATUS)
        await _stop(server, unix)
    if engine.watchdog.fault:
        process.exit_now(FAULT_EXIT_STATUS)


def _export_metrics(http: MetricsServer, info: pb.InfoResponse, weights: WeightManager) -> Metrics:
    metrics = Metrics(http.registry, info)
    if weights.store:
        metrics.skipped_files.set_function(weights.store.skipped.__len__)
    weights.registry.subscribe(
        lambda loaded: metrics.set_resident({name: each.weights for name, each in loaded.items()})
    )
    http.expert_counts = metrics.layers.expert_counts
    http.before_scrape = partial(_wait_for_loop, asyncio.get_running_loop())
    return metrics


def _wait_for_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Let the loop count the calls that it has just answered, which a scraping caller expects."""
    counted = threading.Event()
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(loop.call_soon, counted.set)
        counted.wait(_SCRAPE_WAIT_SECONDS)


def _announce(address: Address, device: str, http: MetricsServer) -> None:
    http.ready = True
    url = f"http://{http.address}/metrics"
    _log.info("serving", extra=logs.fields(address=str(address), device=device, metrics=url))
    logs.flush()
    print(f"Serving on {address} with {device}; metrics at {url}", flush=True)


async def _stop(server: grpc.aio.Server, unix: Sequence[UnixListener]) -> None:
    """Give open calls the grace to finish, and then cancel them."""
    _log.info("stopping")
    process.exit_within(_EXIT_SECONDS, 0)
    await asyncio.gather(server.stop(_GRACE_SECONDS), *(it.stop(_GRACE_SECONDS) for it in unix))
    # gRPC logs a traceback for each cancelled handler that is still alive when the loop closes.
    if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(unwinding, timeout=_UNWIND_SECONDS)
