"""The client behind a real nginx, which resets streams for reasons of its own."""

import contextlib
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4serve_client import Client
from tests.support.fleet import kill, servers, upload
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.programs import needs
from tests.support.reference import Product
from tests.support.server import PATIENT, Scrape, free_address, wait_until

pytestmark = [pytest.mark.deploy, needs("nginx")]

CONFIG = """
daemon off;
master_process off;
user root;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_paths}
    upstream experts {{ {upstreams} }}
    server {{
        listen {address};
        http2 on;
        {settings}
        location / {{ grpc_pass grpc://experts; }}
    }}
}}
"""


@contextlib.contextmanager
def nginx(folder, upstreams, settings=""):
    address = free_address()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    config = CONFIG.format(
        temporary_paths=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
        upstreams=" ".join(f"server {each};" for each in upstreams),
        address=address,
        settings=settings,
    )
    (folder / "nginx.conf").write_text(config)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) == 0

    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "log"]) as process:
        try:
            wait_until(is_listening)
            yield address
        finally:
            process.kill()


@pytest.mark.parametrize("threads", [1, 8])
def test_calls_outlive_the_default_body_limit(server, w, tmp_path, threads):
    """The limit of 1 MiB counts all the requests of a stream together."""
    a = random_rows(1000, 32)
    right = Product(a, w, [400, 600])
    with (
        nginx(tmp_path, [server.address]) as address,
        Client(address, transport="stream") as client,
        ThreadPoolExecutor(threads) as pool,
    ):
        for out in pool.map(lambda _: client.grouped_gemm(a, "w", [400, 600]), range(100)):
            right.check(out)
    assert "too large" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("setting", ["grpc_read_timeout 1s;", "client_body_timeout 1s;"])
def test_an_idle_timeout_costs_no_call(server, w, tmp_path, setting):
    a = random_rows(5, 32)
    with (
        nginx(tmp_path, [server.address], setting) as address,
        Client(address, transport="stream", retry_seconds=0) as client,
    ):
        for pause in (0.99, 0.995, 0.999, 1.5, 0):
            Product(a, w, [2, 3]).check(client.grouped_gemm(a, "w", [2, 3]))
            time.sleep(pause)


def test_calls_outlive_a_server_that_dies_behind_the_proxy(tmp_path):
    a, w = random_rows(3, 32), random_nvfp4(8, 32)
    with (
        servers("cpu", None, PATIENT, []) as (doomed, spare),
        nginx(tmp_path, [doomed.address, f"{spare.address} backup"]) as address,
        Client(address, transport="stream") as stream,
        Client(address, transport="unary") as unary,
        ThreadPoolExecutor(2) as pool,
    ):
        upload(doomed, "w", w), upload(spare, "w", w)
        unary.info(), stream.grouped_gemm(a, "w", [3])
        running = [pool.submit(each.grouped_gemm, a, "w", [3]) for each in (stream, unary)]
        wait_until(lambda: Scrape(doomed).total("queue_depth") == 2)
        kill(doomed)
        for each in running:
            Product(a, w, [3]).check(each.result())
