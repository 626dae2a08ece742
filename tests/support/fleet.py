"""Starts several real servers, and fakes the DNS names that lead to them."""

import contextlib
import dataclasses
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from fp4serve_client import Client
from fp4serve_server.cli.local import LocalServer
from tests.support.checkpoints import DATA
from tests.support.server import Scrape


@contextlib.contextmanager
def servers(device, model, *flag_lists):
    """Start servers side by side, except on a GPU, where each one autotunes.

    A model with input scales gets FP4 activations, as on a B200, unless its flags say otherwise.
    """
    with contextlib.ExitStack() as stack:

        def start(flags):
            if model and "--model" not in flags:
                flags = [*flags, "--model", DATA / model]
            if str(model).endswith("w4a4") and "--activations" not in flags:
                flags = [*flags, "--activations", "fp4"]
            return stack.enter_context(LocalServer(device, None, *map(str, flags)))

        with ThreadPoolExecutor(2 if device == "cpu" else 1) as pool:
            started = list(pool.map(start, flag_lists))
        yield started
        for server in started:
            server.process.terminate()


def shard(ordinal, shards=2, by="experts"):
    return ["--shards", shards, "--ordinal", ordinal, "--shard-by", by]


def addresses(started):
    return [server.address for server in started]


def kill(server):
    server.process.kill()
    server.process.wait()


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def calls_to(server):
    return Scrape(server).total("requests_total", operation="moe", status="OK")


def upload(server, name, weights, revision="first"):
    with Client(server.address) as own:
        return own.put_weights(name, weights, revision=revision)


def part_of(layer, start, stop):
    """Slice the experts of a layer that has no biases."""
    parts = {name: getattr(layer, name)[start:stop] for name in ("gate", "up", "down")}
    if layer.down_input_scale is not None:
        parts["down_input_scale"] = layer.down_input_scale[start:stop]
    return dataclasses.replace(layer, **parts, first_expert=start)


class Dns(dict):
    """Maps names under .test to their IPs. No other lookup is changed."""

    def __init__(self, monkeypatch):
        real, self.is_answering = socket.getaddrinfo, threading.Event()
        self.is_answering.set()

        def getaddrinfo(host, *arguments, **options):
            if not str(host).endswith(".test"):
                return real(host, *arguments, **options)
            self.is_answering.wait()
            if not self.get(host):
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return [each for ip in self[host] for each in real(ip, *arguments, **options)]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
