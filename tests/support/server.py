"""Looking at a real server process from outside."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fp4serve_client import Error
from fp4serve_server.cli.local import LocalServer

TRANSPORTS = ["shared", "stream", "unary"]
PATIENT = ("--max-wait-us", "1000000")  # which keeps calls queued for a second


@contextlib.contextmanager
def serving(device, *flags, path=None):
    """A server with a same-host socket, which must log no traceback."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths can be too long for a socket
        path = path or f"{folder}/socket"
        with LocalServer(device, None, "--socket", str(path), *flags) as server:
            server.socket_path = str(path)
            yield server
            assert "Traceback" not in server.log(), server.log()


def fp4serve(*arguments, **variables):
    command = [sys.executable, "-m", "fp4serve_server", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def get(url):
    """The status and the body."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Scrape:
    def __init__(self, server, path=""):
        families = text_string_to_metric_families(get(server.metrics_url + path)[1])
        self.samples = [sample for family in families for sample in family.samples]

    def total(self, name, **labels):
        """The sum of the series that have these labels."""
        full_name = name if name.startswith("process_") else f"fp4serve_{name}"
        return sum(
            sample.value
            for sample in self.samples
            if sample.name == full_name and labels.items() <= sample.labels.items()
        )


def probe(server, name):
    return get(server.metrics_url.replace("/metrics", name))[0]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def memory_of(server, field):
    """In bytes: VmRSS, its peak VmHWM, or VmData."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) << 10


def restart_peak(server):
    """Brings VmHWM down to VmRSS, and returns that."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    return memory_of(server, "VmRSS")


def events(server, message):
    """The lines of a JSON log that have this message."""
    lines = map(json.loads, server.log().split("\n")[:-1])
    return [event for event in lines if event["message"] == message]


def open_channel(server, *options):
    """With a connection of its own."""
    own = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(server.address, [*own, *options])


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


@contextlib.contextmanager
def refused(code, *fragments):
    """The block must fail with this status, and with each fragment in its message."""
    with pytest.raises((Error, grpc.RpcError)) as caught:
        yield caught
    error = caught.value
    ours = isinstance(error, Error)
    status, message = (error.code, error.message) if ours else (error.code(), error.details())
    assert status.name == code, message
    for fragment in fragments:
        assert fragment in message
