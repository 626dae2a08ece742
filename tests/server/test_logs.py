"""What the log says, and what it never does."""

import copy
import json
import re
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest
import torch

from fp4serve_client import Client
from fp4serve_client._messages import uploads
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from tests.support.checkpoints import DATA
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.layers import random_call, random_layer
from tests.support.server import (
    TRANSPORTS,
    Scrape,
    events,
    fp4serve,
    get,
    open_channel,
    refused,
    serving,
    wait_until,
)
from tests.support.wire import RawStream, start_of

AWKWARD = 'a" level=ERROR \\n %s {0} \\'  # printable, so it is a good name


@pytest.fixture(scope="module")
def server():
    with serving("cpu", "--log-format", "json", "--log-level", "debug") as running:
        yield running
        running.process.terminate()
        running.process.wait()
        assert events(running, "stopping")  # and every line is JSON


def logged(server, request_id, message="call ended"):
    def find():
        return [each for each in events(server, message) if each["request_id"] == request_id]

    wait_until(find)
    (event,) = find()
    return event


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_error_names_its_line(server, client):
    with refused("NOT_FOUND") as caught:
        client.grouped_gemm(random_rows(1, 32), "absent", [1])
    event = logged(server, caught.value.request_id)
    assert (event["operation"], event["status"]) == ("grouped_gemm", "NOT_FOUND")
    assert (event["level"], event["error"]) == ("INFO", caught.value.message)
    assert re.fullmatch(r"pid:\d+|ipv4:127\.0\.0\.1:\d+", event["peer"])


@pytest.mark.parametrize(
    ("asked", "is_kept"), [("trace-7/a", True), ('a b"', False), ("x" * 129, False)]
)
def test_a_caller_may_choose_the_id(server, stub, asked, is_kept):
    messages = uploads.put_weights(AWKWARD, random_nvfp4(8, 32), None)
    _, call = stub.PutWeights.with_call(messages, metadata=[("x-request-id", asked)])
    given = dict(call.trailing_metadata())["x-request-id"]
    assert (given == asked) == is_kept
    assert logged(server, given)["status"] == "OK"
    assert logged(server, given, "weights were put")["name"] == AWKWARD


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_values_of_tensors_stay_out(server, client):
    client.put_weights("layer", layer := random_layer(4, 32, 16))
    x, ids, weights = random_call(2, layer)
    with refused("INVALID_ARGUMENT", "987654321") as caught:
        client.moe("layer", x, torch.full_like(ids, 987654321), weights)
    assert logged(server, caught.value.request_id)["status"] == "INVALID_ARGUMENT"
    assert "987654321" not in server.log()


def test_a_name_stays_one_label(server, client):
    client.put_weights(AWKWARD, layer := random_layer(4, 32, 16))
    client.moe(AWKWARD, *random_call(2, layer))
    for path in ("", "/experts"):
        labels = [sample.labels for sample in Scrape(server, path).samples]
        assert {each["layer"] for each in labels if "layer" in each} == {AWKWARD}


def test_text_keeps_to_its_line_and_its_field_and_floods_are_cut_short():
    with serving("cpu") as server, Client(server.address) as client, open_channel(server) as raw:
        client.put_weights(AWKWARD, random_nvfp4(8, 32))
        with refused("INVALID_ARGUMENT"):
            client.put_weights("a\nERROR forged\x1b[2J", random_nvfp4(8, 32))
        get(server.metrics_url + "/%0AERROR%20forged")
        delete, request = Fp4ServiceStub(raw).DeleteWeights, pb.DeleteWeightsRequest(name=AWKWARD)
        delete(request)

        def failures_of(count):
            return [delete.future(request).exception() for _ in range(count)]

        failures_of(500)
        wait_until(lambda: failures_of(1) and "left_out=" in server.log())
        lines = server.log().splitlines()
    assert all(re.match(r"\d{4}-\S+ INFO [a-z]", line) and line.isprintable() for line in lines)
    assert f" name={json.dumps(AWKWARD)} " in next(line for line in lines if "were put" in line)
    assert len(lines) < 300


def test_a_failed_start_is_json_too():
    done = fp4serve("serve", "--log-format", "json", "--listen", "nowhere")
    event = json.loads(done.stderr)
    assert (done.returncode, event["level"]) == (1, "CRITICAL")
    assert "is not HOST:PORT" in event["message"]
    assert set(event) == {"time", "level", "message"}


def test_loading_a_model_is_json_too():
    with serving("cpu", "--log-format", "json", "--model", str(DATA / "mo_qwen3_w4a4")) as server:
        assert events(server, "serving")


def test_a_log_that_nobody_reads_stops_no_call_and_says_what_it_lost():
    command = [sys.executable, "-m", "fp4serve_server", "serve", "--device", "cpu"]
    command += ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--log-level", "debug"]
    start, _ = start_of(0, random_rows(1, 32), "absent", [1])
    with (
        subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            server = types.SimpleNamespace(address=process.stdout.readline().split()[2])
            with RawStream(server) as stream, Client(server.address) as client:
                for start.id in range(6000):  # more lines than the pipe and the queue hold
                    stream.send(copy.deepcopy(start))
                assert len(stream.answers(6000)) == 6000
                told = pool.submit(any, ("dropped_lines=" in line for line in process.stderr))
                wait_until(lambda: client.info() and told.done())
            assert told.result()
        finally:
            process.terminate()
        assert process.wait(20) == 0
