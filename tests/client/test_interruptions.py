"""Ctrl-C and forks, which can come at any moment."""

import asyncio
import contextlib
import gc
import itertools
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4serve_client import AsyncClient, Client
from tests.support.fleet import frozen
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, wait_until


@contextlib.contextmanager
def another_caller(client, w):
    """A second thread shares the client, and none of its calls may fail."""
    done, a = threading.Event(), random_rows(4, 32)
    right = Product(a, w, [1, 3])

    def call_until_done():
        while not done.wait(0.002):
            right.check(client.grouped_gemm(a, "w", [1, 3], timeout=20))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call_until_done)
        try:
            yield
        finally:
            done.set()
        running.result()


def interrupt_at(target, call):
    """Raise KeyboardInterrupt at the client's nth line. Return False if it ran fewer lines."""
    lines, fired = itertools.count(), []

    def trace(frame, event, _):
        if not any(it in frame.f_code.co_filename for it in ("fp4serve_client", "fp4serve_proto")):
            return None
        if event == "line" and next(lines) == target:
            fired.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        # Raising at some lines leaves `sys.exc_info` set, and a generator has one of its own.
        list(call() for _ in range(1))  # noqa: C400
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert not fired, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize(
    ("transport", "is_cluster"), [*((each, False) for each in TRANSPORTS), ("shared", True)]
)
def test_ctrl_c_at_each_line_is_raised_and_the_client_works(server, w, transport, is_cluster):
    a = random_rows(5, 32)
    right = Product(a, w, [2, 3])
    address = [server.address] if is_cluster else server.address

    def call():
        right.check(client.grouped_gemm(a, "w", [2, 3], timeout=20))

    with Client(address, transport=transport, retry_seconds=0) as client, another_caller(client, w):
        call()
        for line in itertools.count():
            if not interrupt_at(line, call):
                break
            call()
    assert line > 50


def test_ctrl_c_at_each_line_of_an_async_call(server, w):
    a = random_rows(5, 32)
    right = Product(a, w, [2, 3])
    client = AsyncClient(server.address, retry_seconds=0)

    def call():
        right.check(asyncio.run(client.grouped_gemm(a, "w", [2, 3], timeout=20)))

    call()
    for line in itertools.count():
        if not interrupt_at(line, call):
            break
        call()
    assert line > 50


@pytest.fixture
def _sigint_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_sigint_raises")
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_real_signals_are_raised_and_the_client_works(server, w, transport):
    a = random_rows(5, 32)
    right = Product(a, w, [2, 3])
    main = threading.main_thread().ident

    def call_until_interrupted(seconds):
        threading.Timer(seconds, signal.pthread_kill, (main, signal.SIGINT)).start()
        for _ in range(20_000):
            client.grouped_gemm(a, "w", [2, 3], timeout=20)

    with Client(server.address, transport=transport) as client, another_caller(client, w):
        for step in range(30):
            with pytest.raises(KeyboardInterrupt):
                call_until_interrupted(0.05 + step / 7000)
            right.check(client.grouped_gemm(a, "w", [2, 3], timeout=20))


@pytest.mark.usefixtures("_sigint_raises")
def test_an_interrupted_upload_keeps_nothing_of_its_weights(server):
    def is_freed():
        gc.collect()
        return codes() is None

    weights = random_nvfp4(16, 2048, 2048)  # It is more than the sockets can buffer.
    codes = weakref.ref(weights.data)
    with Client(server.address) as client:
        client.info()
        with frozen(server):
            threading.Timer(1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                client.put_weights("interrupted", weights)
        del weights
        wait_until(is_freed, 10)
        assert "interrupted" not in [each.name for each in client.list_weights()]


def test_dropping_a_client_or_a_result_runs_no_code_that_could_swallow_ctrl_c(server, w):
    held = [client := Client(server.address), client.grouped_gemm(random_rows(1, 32), "w", [1, 0])]
    del client
    assert not interrupt_at(0, held.clear)


FORKING = """
import os, signal, sys, threading, time, torch
from fp4serve_client import Client, Error

address, transport, is_calling = sys.argv[1:]
client, done = Client(address, transport=transport, retry_seconds=0), threading.Event()

def call(client):
    return client.grouped_gemm(torch.ones(1, 32).half(), "w", [1, 0], timeout=20)

def keep_calling():
    while is_calling and not done.is_set():
        call(client)

(caller := threading.Thread(target=keep_calling)).start()
for _ in range(30):
    expected = call(client)
    time.sleep(0.002)
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            with Client(address, transport=transport) as own:
                outcome = "worked" if torch.equal(call(own), expected) else "wrong"
        except Error as error:
            outcome = error.code.name
        print(outcome, flush=True)
        os._exit(0)
    if status := os.waitpid(child, 0)[1]:
        print(f"status-{status}", flush=True)
done.set()
"""


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("is_calling", ["", "yes"], ids=["idle", "calling"])
def test_a_forked_child_that_makes_a_client_works_or_raises(server, w, transport, is_calling):
    command = [sys.executable, "-c", FORKING, server.address, transport, is_calling]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    outcomes = done.stdout.split()
    may_raise = is_calling and transport != "shared"
    assert len(outcomes) == 30
    assert set(outcomes) <= {"worked", *(["FAILED_PRECONDITION"] if may_raise else [])}, done.stderr
