"""/metrics, as Prometheus and its tools see it."""

import re
import socket
import struct
import subprocess
import urllib.parse
from pathlib import Path

import pytest
import yaml

from fp4serve_client import Client
from fp4serve_client._messages import requests
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.layers import random_call, random_layer
from tests.support.manual import example, examples
from tests.support.programs import needs
from tests.support.prometheus import scraping
from tests.support.server import TRANSPORTS, Scrape, get, refused, serving, wait_until
from tests.support.wire import RawStream, start_of

STAGES = ["decode", "queue", "copy_in", "kernel", "copy_out", "encode"]
PAGE = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()


@pytest.fixture
def call(client):
    client.put_weights("w", random_nvfp4(3, 40, 64))
    client.grouped_gemm(random_rows(0, 64), "w", [0] * 3)  # the first call also asks for Info
    return lambda: client.grouped_gemm(random_rows(10, 64, FP4), "w", [4, 0, 6])


@pytest.fixture
def both_calls(client, call):
    layer = random_layer(4, 32, 16, input_scale=1e-4, down_input_scale=1.0)  # which clips
    client.put_weights("layer", layer)
    return lambda: (call(), client.moe("layer", *random_call(5, layer)))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_one_call_moves_each_metric_by_its_own_amount(server, call, reports, transport):
    reports.clear()
    before = Scrape(server)
    call()
    after = Scrape(server)

    def grew(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    gemm = {"operation": "grouped_gemm"}
    assert grew("requests_total") == grew("requests_total", **gemm, status="OK") == 1
    assert grew("kernel_launches_total", kernel=reports[0].kernels[0]) == 1
    assert grew("rows_total") == 10
    assert grew("flops_total") == 2 * 10 * 40 * 64
    assert grew("kernel_bytes_total") == 2 * 40 * 36 + 10 * 36 + 10 * 40 * 2
    request = requests.grouped_gemm(random_rows(10, 64, FP4), "w", [4, 0, 6], None)
    envelope = grew("received_bytes_total", **gemm) - request.whole().ByteSize()
    assert envelope == 0 if transport == "unary" else 0 < envelope < 60
    assert grew("batch_rows_sum", **gemm) == 10
    assert grew("batch_requests_sum", **gemm) == grew("batch_requests_count", **gemm) == 1
    assert 800 < grew("sent_bytes_total", **gemm) < 1000
    for stage in STAGES:
        assert grew("stage_duration_seconds_count", **gemm, stage=stage) == 1
    kernel = grew("stage_duration_seconds_sum", stage="kernel")
    assert [kernel, grew("kernel_seconds_total")] == pytest.approx([reports[0].timings.kernel] * 2)
    assert grew("stage_duration_seconds_sum") < grew("request_duration_seconds_sum")
    for histogram in ("request", "stage"):
        name = f"fp4serve_{histogram}_duration_seconds_bucket"
        assert min(float(s.labels["le"]) for s in after.samples if s.name == name) == 10e-6


def test_a_refusal_is_counted_by_status_and_not_as_latency(server, client):
    before = Scrape(server)
    with refused("NOT_FOUND"):
        client.delete_weights("none")
    after = Scrape(server)
    labels = {"operation": "delete_weights", "status": "NOT_FOUND"}
    assert after.total("requests_total", **labels) == before.total("requests_total", **labels) + 1
    count = "request_duration_seconds_count"
    assert after.total(count) == before.total(count)


def test_a_new_server_has_its_series_already_so_that_rate_sees_a_first_increase(device):
    def series(scrape):
        ours = [sample for sample in scrape.samples if sample.name.startswith("fp4serve_")]
        return {(sample.name, *sorted(sample.labels.items())) for sample in ours}

    with serving(device) as server, Client(server.address) as client:
        before = Scrape(server)
        client.put_weights("w", random_nvfp4(40, 64))
        client.grouped_gemm(random_rows(1, 64), "w", [1])
        with refused("NOT_FOUND"):
            client.grouped_gemm(random_rows(1, 64), "none", [1])
        with refused("INVALID_ARGUMENT"), RawStream(server) as stream:
            stream.send(start_of(1, random_rows(1, 64), "w", [1])[0])
            stream.send(start_of(1, random_rows(1, 64), "w", [1])[0])
            list(stream.replies)
        wait_until(lambda: Scrape(server).total("requests_total", operation="stream"))
        assert series(Scrape(server)) == series(before)
    assert before.total("requests_total") == 0
    assert ("fp4serve_gpu_memory_bytes", ("state", "reserved")) in series(before)


def test_resident_bytes_follow_replacement_and_deletion(server, client):
    def resident():
        scrape = Scrape(server)
        return scrape.total("resident_weight_sets"), scrape.total("resident_bytes")

    client.put_weights("a", random_nvfp4(4, 256, 64))
    a, b = (client.put_weights(name, random_nvfp4(64, 64)).resident_bytes for name in "ab")
    assert resident() == (2, a + b)
    client.delete_weights("a")
    assert resident() == (1, b)


@pytest.mark.parametrize("path", ["/metrics", "/metrics/experts"])
def test_a_scraper_that_hangs_up_leaves_no_traceback(server, both_calls, path):
    url = urllib.parse.urlsplit(server.metrics_url)
    for _ in range(20):
        with socket.create_connection((url.hostname, url.port)) as scraper:
            reset_on_close = struct.pack("ii", 1, 0)
            scraper.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)
            scraper.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
    assert get(server.metrics_url)[0] == 200
    assert "Traceback" not in server.log()


def test_the_manual_lists_every_metric(server, call):
    call()
    exported = set(re.findall(r"# TYPE (fp4serve_\w+)", get(server.metrics_url)[1]))
    assert set(re.findall(r"^\| `(fp4serve_\w+)`", PAGE, re.MULTILINE)) == exported


@needs("promtool")
@pytest.mark.parametrize("path", ["", "/experts"])
def test_promtool_finds_no_fault(server, both_calls, path):
    both_calls()
    text = get(server.metrics_url + path)[1]
    said = subprocess.run(
        ["promtool", "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert (said.returncode, said.stderr) == (0, b"")


@needs("prometheus")
def test_prometheus_answers_the_queries_in_the_manual(server, both_calls):
    config, queries = (
        example("docs/observability.md", "scrape_configs"),
        examples("docs/observability.md", "promql"),
    )

    def answered(query):
        both_calls()
        return any(each.values[0] > 0 for each in prometheus.query(query))

    with scraping([server], yaml.safe_load(config)) as prometheus:
        for query in queries:
            wait_until(lambda query=query: answered(query), seconds=60)
