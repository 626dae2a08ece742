"""`fp4serve bench ADDRESS`."""

import json

import numpy as np
import pytest

from fp4serve_client import Client
from fp4serve_server.cli.bench import load, suite, tables, workloads
from fp4serve_server.cli.bench.config import LoadConfig
from fp4serve_server.cli.bench.shapes import LOAD_SHAPES, GemmShape, MoEShape
from tests.support.checkpoints import DATA
from tests.support.layers import random_layer
from tests.support.server import Scrape, fp4serve, refused, serving


@pytest.fixture(scope="module")
def server(device):
    with serving(device) as running:
        yield running


def test_paced_processes_on_a_resident_layer(server):
    with Client(server.address) as client:
        client.put_weights("layer", random_layer(4, 32, 16, first_expert=8))
        flags = "--weights layer --rows 3 --top-k 2 --clients 2 --rate 20 --seconds 1 --json"
        done = fp4serve("bench", server.address, *flags.split())
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)["load"]["layer"]
        assert Scrape(server).total("layer_slots_total") >= found["calls"] * 3 * 2
        client.delete_weights("layer")
    assert found["transport"] == "shared"
    assert 10 <= found["calls"] <= 42
    assert found["rows_per_second"] == pytest.approx(3 * found["calls_per_second"])
    assert 0 < found["overhead"]["p50"] < found["round_trip"]["p50"] <= found["round_trip"]["p99"]
    assert list(found["stages"]) == [*load.STAGES, "elsewhere"]


def test_shapes_are_uploaded_loaded_shown_and_deleted(server, monkeypatch, capsys):
    monkeypatch.setitem(LOAD_SHAPES, "gemm", GemmShape([2, 5], 32, 64))
    monkeypatch.setitem(LOAD_SHAPES, "moe", MoEShape(3, 8, 2, 64, 32))
    config = LoadConfig(1, 0.1, None, "stream")
    tables.show(suite.run_remote(server.address, ["gemm", "moe"], config, "float16"))
    shown = capsys.readouterr().out
    for text in ("1 client, back to back", "gemm", "moe", "stream", "round trip p99", "copy in"):
        assert text in shown
    with Client(server.address) as client:
        assert client.list_weights() == []
        with refused("NOT_FOUND", "--weights"):
            workloads.resident(client, "none", 1, 1, None)


def test_a_run_deletes_what_a_killed_one_left_once_that_has_expired(server, monkeypatch):
    monkeypatch.setitem(LOAD_SHAPES, "gemm", shape := GemmShape([1], 16, 16))
    with Client(server.address) as client, workloads.uploaded(client, shape) as running:
        with monkeypatch.context() as killed:
            killed.setattr(client, "delete_weights", lambda name: None)
            with workloads.uploaded(client, shape, seconds=-86400):
                pass
        assert len(client.list_weights()) == 2
        suite.run_remote(server.address, ["gemm"], LoadConfig(1, 0.1), "float16")
        assert [each.name for each in client.list_weights()] == [running.name]


def test_an_upload_that_is_interrupted_as_it_ends_is_deleted(server, monkeypatch):
    def interrupted(*arguments):
        put_weights(*arguments)
        raise KeyboardInterrupt

    with Client(server.address) as client:
        put_weights = client.put_weights
        monkeypatch.setattr(client, "put_weights", interrupted)
        with pytest.raises(KeyboardInterrupt), workloads.uploaded(client, GemmShape([1], 16, 16)):
            pass
        assert client.list_weights() == []


def test_a_server_that_cannot_keep_the_pace_shows_in_the_latency(server):
    with (
        Client(server.address) as client,
        workloads.uploaded(client, GemmShape([1], 16, 16)) as work,
    ):
        samples = load.run_client(load.Job(server.address, work, rate=1e6), 0.3)
    assert samples.calls[-1, 0] > 0.2


def test_a_slow_warm_up_takes_nothing_from_the_timed_run(server, monkeypatch):
    monkeypatch.setattr(load, "_WARM_UP_SECONDS", 0)
    with (
        Client(server.address) as client,
        workloads.uploaded(client, GemmShape([1], 16, 16)) as work,
    ):
        samples = load.run_client(load.Job(server.address, work, warm_up_calls=200), 0.3)
    assert samples.seconds >= 0.3


def test_the_summary():
    stages = np.tile([1e-6, 2e-6, 3e-6, 40e-6, 5e-6], (101, 1))
    calls = np.column_stack([np.arange(100, 201) * 1e-6, np.full(101, 2), stages])
    found = load.summarize([load.Samples(calls, 0.5, 16, "shared")] * 2)
    assert (found["calls_per_second"], found["rows_per_second"]) == (404, 404 * 16)
    assert found["round_trip"] == pytest.approx({"p50": 150, "p90": 190, "p99": 199, "max": 200})
    assert (found["overhead"]["p50"], found["stages"]["elsewhere"]) == pytest.approx((110, 99))


def test_its_processes_use_the_credentials_in_the_environment(tmp_path):
    (tokens := tmp_path / "tokens").write_text("0123456789abcdef")
    flags = ("--model", str(DATA / "mo_qwen3_w4a4"), "--compute-tokens", str(tokens))
    asked = ("--weights", "model.layers.0.mlp.experts", "--top-k", "2", "--seconds", "0.2")
    with serving("cpu", *flags) as server:
        done = fp4serve("bench", server.address, *asked, FP4SERVE_CLIENT_TOKEN_FILE=str(tokens))
        assert done.returncode == 0, done.stderr
        assert Scrape(server).total("layer_slots_total")
