"""Putting a server together, and running it until it is told to stop."""

import asyncio
import contextlib
import ctypes
import logging
import os
import signal
import threading
from collections.abc import Mapping

import torch

from fp4serve_server.limits import Limits
from fp4serve_server.metrics import Metrics
from fp4serve_server.placement import Placement, Resident
from fp4serve_server.service import Service
from fp4serve_server.transports.address import Address
from fp4serve_server.transports.monitor import Monitor
from fp4serve_server.transports.rpc import RpcServer
from fp4serve_server.worker import Worker

_GRACE_SECONDS, _EXIT_SECONDS = 8, 9  # Docker kills after 10

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MALLOC_OPTIONS = {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 512 << 20, _M_TOP_PAD: 64 << 20}

_log = logging.getLogger(__name__)


async def serve(
    address: Address,
    monitor: Monitor,
    placement: Placement,
    residents: Mapping[str, Resident],
    limits: Limits,
) -> None:
    _keep_freed_memory()
    if placement.device.type == "cuda":
        torch.set_num_threads(1)  # the host only copies and checks, where waking a pool is slower
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    metrics = Metrics(monitor.registry)
    monitor.expert_counts = metrics.layers.expert_counts
    with contextlib.closing(Worker(placement, limits, metrics)) as worker:
        service = Service(worker, placement, residents, limits, metrics)
        metrics.declare_server(service.description)
        server = RpcServer(address, service, metrics)
        await server.start()
        monitor.ready = True
        print(
            f"Serving on {server.address} with {service.description.device_name}; "
            f"metrics at http://{monitor.address}/metrics",
            flush=True,
        )
        await stop.wait()
        _log.info("stopping")
        monitor.ready = False
        _exit_within(_EXIT_SECONDS)
        await server.stop(_GRACE_SECONDS)


def _exit_within(seconds: float) -> None:
    """A thread cannot be interrupted, and Python would wait for one whose caller has gone."""

    def leave() -> None:
        _log.warning("exiting without waiting for the work of cancelled calls")
        os._exit(0)

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()


def _keep_freed_memory() -> None:
    """By default glibc maps each large message afresh, and page faults cost more than the copy."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)
