"""Putting a server together, and running it until it is told to stop."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.batches.device import Device
from fp4serve_server.buffers import Pool
from fp4serve_server.compute import Compute
from fp4serve_server.decode import Decoder
from fp4serve_server.limits import Limits, Tuning
from fp4serve_server.metrics import Metrics
from fp4serve_server.placement import Placement, Resident
from fp4serve_server.registry import Registry
from fp4serve_server.service import Service
from fp4serve_server.transports.address import Address
from fp4serve_server.transports.monitor import Monitor
from fp4serve_server.transports.rpc import RpcServer
from fp4serve_server.transports.shared import SharedServer
from fp4serve_server.worker import Worker

_GRACE_SECONDS, _EXIT_SECONDS = 8, 9  # Docker kills after 10
_UNWIND_SECONDS = _TURN_SECONDS = 0.5
_SWITCH_SECONDS = 50e-6

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MALLOC_OPTIONS = {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 512 << 20, _M_TOP_PAD: 64 << 20}

_log = logging.getLogger(__name__)


class Endpoints(NamedTuple):
    address: Address
    monitor: Monitor
    same_host: socket.socket | None


async def serve(
    endpoints: Endpoints,
    placement: Placement,
    residents: Mapping[str, Resident],
    limits: Limits,
    tuning: Tuning,
) -> None:
    address, monitor, same_host = endpoints
    _tune_process(placement.device)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    metrics = Metrics(monitor.registry)
    monitor.expert_counts = metrics.layers.expert_counts
    monitor.before_scrape = functools.partial(_wait_for_turn, asyncio.get_running_loop())
    registry = Registry(residents)
    registry.follow(metrics.set_resident)
    device = Device(placement, limits, tuning, metrics)
    with contextlib.closing(Worker(device, limits, tuning, metrics)) as worker:
        pool = Pool(placement.device, tuning.pinned_bytes)
        compute = Compute(Decoder(registry, limits, tuning.batching), worker, pool, limits)
        registry.follow(lambda _: compute.forms.clear())
        service = Service(registry, placement, limits, same_host.getsockname() if same_host else "")
        info = service.description
        metrics.declare_server(info)
        rpc = RpcServer(address, service, compute, metrics)
        servers: list[RpcServer | SharedServer] = [rpc]
        if same_host:
            greeting = pb.Greeting(
                instance=info.instance, region_bytes=tuning.region_bytes, busy_poll=tuning.busy_poll
            )
            servers.insert(0, SharedServer(same_host, greeting, placement.device, compute, metrics))
        gc.freeze()  # or each full collection would walk all of torch, for tens of milliseconds
        for server in servers:
            await server.start()
        monitor.ready = True
        print(
            f"Serving on {rpc.address} with {info.device_name}; "
            f"metrics at http://{monitor.address}/metrics",
            flush=True,
        )
        await stop.wait()
        _log.info("stopping")
        monitor.ready = False
        _exit_within(_EXIT_SECONDS)
        await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in servers))
        await _let_tasks_unwind()


def _wait_for_turn(loop: asyncio.AbstractEventLoop) -> None:
    """Calls are counted just after they are answered, and a caller that scrapes expects its own."""
    turned = threading.Event()
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(loop.call_soon, turned.set)  # behind what this turn queues
        turned.wait(_TURN_SECONDS)


async def _let_tasks_unwind() -> None:
    """gRPC logs a traceback for each cancelled handler that the loop's closing finds alive."""
    if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(unwinding, timeout=_UNWIND_SECONDS)


def _exit_within(seconds: float) -> None:
    """A thread cannot be interrupted, and Python would wait for one whose caller has gone."""

    def leave() -> None:
        _log.warning("exiting without waiting for the work of cancelled calls")
        os._exit(0)

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()


def _tune_process(device: torch.device) -> None:
    # By default glibc maps each large message afresh, and page faults cost more than the copy.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)
    # By default a scrape or an upload keeps the GIL for 5 ms each time that the loop lets go of it.
    sys.setswitchinterval(_SWITCH_SECONDS)
    if device.type == "cuda":
        torch.set_num_threads(1)  # the host only copies and checks, where waking a pool is slower
