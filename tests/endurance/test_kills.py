"""SIGKILL, again and again, while weights are uploaded, replaced and deleted."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4serve_client import Client, Error
from fp4serve_server.cli.local import LocalServer
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import Scrape

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(1800)]

KILLS, WRITERS, NAMES_EACH, VERSIONS = 50, 3, 2, 7


def test_kills_lose_nothing_that_was_acknowledged_and_mix_nothing(tmp_path):
    rng, a = random.Random(0), random_rows(4, 1024)
    versions = [random_nvfp4(4, 256 * (1 + index % 3), 1024) for index in range(VERSIONS)]
    products = [Product(a, w, [1] * 4) for w in versions]
    names = [[f"{writer}/{each}" for each in range(NAMES_EACH)] for writer in range(WRITERS)]
    allowed = {name: {None} for name in itertools.chain(*names)}  # indices into `versions`
    index_of, acknowledged, caught_writing = {}, itertools.count(), 0

    def write_until_killed(client, own, rng):
        while True:
            (old,) = allowed[name := rng.choice(own)]
            new = rng.choice([each for each in [None, *range(VERSIONS)] if each != old])
            allowed[name] = {old, new}
            try:
                if new is None:
                    client.delete_weights(name)
                else:
                    assert index_of[client.put_weights(name, versions[new]).version] == new
            except Error as error:
                return error.code.name
            allowed[name] = {new}
            next(acknowledged)

    def check_what_came_back(server, client):
        found = {each.name: index_of[each.version] for each in client.list_weights()}
        assert Scrape(server).total("store_skipped_files") == 0
        for name in allowed:
            index = found.pop(name, None)
            assert index in allowed[name], name
            allowed[name] = {index}
            if index is not None:
                products[index].check(client.grouped_gemm(a, name, [1] * 4), name)
        assert not found

    for kill in range(KILLS + 1):
        with (
            LocalServer("cpu", None, "--store", str(tmp_path)) as server,
            Client(server.address, retry_seconds=0) as client,
            ThreadPoolExecutor(WRITERS) as pool,
        ):
            if not index_of:
                index_of = {client.put_weights("x", w).version: i for i, w in enumerate(versions)}
                client.delete_weights("x")
            check_what_came_back(server, client)
            if kill == KILLS:
                break
            seeded = [(own, random.Random(rng.random())) for own in names]
            writing = [pool.submit(write_until_killed, client, *each) for each in seeded]
            time.sleep(rng.uniform(0, 0.5))
            # Half of the kills are aimed at the few milliseconds in which a file is written.
            partial, deadline = tmp_path / "upload.partial", time.monotonic() + 5
            while kill % 2 and not partial.exists() and time.monotonic() < deadline:
                time.sleep(0.0002)
            time.sleep(rng.uniform(0, 0.004))
            server.process.kill()
            server.process.wait()
            caught_writing += partial.exists()
            assert [each.result() for each in writing] == ["UNAVAILABLE"] * WRITERS

    print(
        f"{KILLS} kills, {caught_writing} in mid-write, {next(acknowledged)} changes acknowledged"
    )
    assert caught_writing
