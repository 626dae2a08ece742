"""Uploading, listing, replacing and deleting."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp4serve_client import Client, Error, NVFP4Tensor
from fp4serve_client._messages import uploads
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.cli.local import LocalServer
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import Scrape, refused, serving, wait_until


def messages(name, w, bias=None, size=100):
    """An upload whose chunks pay no heed to where one tensor ends."""
    header, *chunks, commit = uploads.put_weights(name, w, bias)
    whole = b"".join(message.chunk for message in chunks)
    cut = (whole[start : start + size] for start in range(0, len(whole), size))
    return [header, *(pb.PutWeightsRequest(chunk=chunk) for chunk in cut), commit]


@pytest.fixture
def old_weights_stay(client):
    a, old = random_rows(4, 48), random_nvfp4(2, 21, 48)
    stored = client.put_weights("w", old)
    yield
    assert client.list_weights() == [stored]
    Product(a, old, [1, 3]).check(client.grouped_gemm(a, "w", [1, 3]))


def test_list_and_delete(client):
    second = client.put_weights("層/b", random_nvfp4(8, 32), bias=torch.zeros(8))
    first = client.put_weights("a", random_nvfp4(3, 64, 128))
    assert client.list_weights() == [first, second]
    assert (first.name, first.shape, first.has_bias) == ("a", (3, 64, 128), False)
    assert (second.shape, second.has_bias) == ((1, 8, 32), True)
    assert first.resident_bytes >= 3 * 64 * 128 * 9 // 16
    client.delete_weights("a")
    assert client.list_weights() == [second]
    with refused("NOT_FOUND", "name: ", "'a'"):
        client.delete_weights("a")


def test_weights_larger_than_a_message(client):
    a, w = random_rows(2, 4096), random_nvfp4(33, 1024, 4096)
    assert w.data.nbytes > client.info().limits.max_message_bytes
    client.put_weights("w", w)
    sizes = [1, *[0] * 31, 1]
    Product(a, w, sizes).check(client.grouped_gemm(a, "w", sizes))


def test_chunks_may_be_cut_anywhere(client, stub):
    a, w, bias = random_rows(3, 16), random_nvfp4(3, 7, 16), torch.randn(3, 7)
    stub.PutWeights(iter(messages("w", w, bias, size=5)))
    Product(a, w, [1, 1, 1], bias).check(client.grouped_gemm(a, "w", [1, 1, 1]))


def test_a_version_follows_all_of_the_content_and_nothing_else(client):
    w = random_nvfp4(2, 8, 32)
    data, scales, scale = w.data, w.scales.view(torch.uint8), w.global_scale
    others = [
        (NVFP4Tensor(data ^ 1, scales, scale), None),
        (NVFP4Tensor(data, scales + 1, scale), None),
        (NVFP4Tensor(data, scales, scale * 2), None),
        (NVFP4Tensor(data.view(2, 16, 8), scales.view(2, 16, 1), scale), None),
        (w, torch.zeros(2, 8)),
        (w, torch.ones(2, 8)),
    ]
    version = client.put_weights("w", w).version
    assert client.put_weights("another name", w).version == version
    versions = {client.put_weights("w", other, bias=bias).version for other, bias in others}
    assert len(versions - {version}) == len(others)


def test_under_traffic_each_reply_matches_the_version_that_it_names(client, reports):
    a, w = random_rows(20, 256), random_nvfp4(2, 128, 256)
    both = [w, NVFP4Tensor(w.data, w.scales, w.global_scale * 2)]
    products = {client.put_weights("w", each).version: Product(a, each, [5, 15]) for each in both}

    def churn():
        for each in both * 15:
            client.put_weights("w", each)
            client.put_weights("w", each)
            if each is w:
                client.delete_weights("w")

    with ThreadPoolExecutor(1) as pool:
        churning, failures = pool.submit(churn), set()
        while not churning.done():
            try:
                out = client.grouped_gemm(a, "w", [5, 15])
                products[reports[-1].versions[0]].check(out)
            except Error as error:
                failures.add(error.code.name)
        churning.result()
    assert failures <= {"NOT_FOUND"}
    assert {report.versions[0] for report in reports} == set(products)


def test_calls_are_served_while_an_upload_is_made_resident(device, monkeypatch, tmp_path):
    gate = tmp_path / "gate"
    planted = f"""if 1:
        import pathlib, time
        from fp4serve_server.models.loader import WeightLoader
        def load(self, source, origin, real=WeightLoader.load, gate=pathlib.Path({str(gate)!r})):
            if source.shape[0] == 3:
                gate.touch()
                while gate.exists():
                    time.sleep(0.01)
            return real(self, source, origin)
        WeightLoader.load = load
    """
    run_in_children(monkeypatch, tmp_path, planted)
    a, w = random_rows(4, 48), random_nvfp4(2, 21, 48)
    with ThreadPoolExecutor(1) as pool, serving(device) as server, Client(server.address) as client:
        client.put_weights("w", w)
        uploading = pool.submit(client.put_weights, "w", random_nvfp4(3, 21, 48))
        wait_until(gate.exists)
        Product(a, w, [1, 3]).check(client.grouped_gemm(a, "w", [1, 3], timeout=10))
        gate.unlink()
        assert uploading.result().shape[0] == 3


def test_host_memory_comes_back_from_below_newer_weights():
    w = random_nvfp4(4, 1024, 2048)
    with LocalServer("cpu") as server, Client(server.address) as client:
        *older, _ = [client.put_weights(f"w{number}", w) for number in range(40)]
        before = Scrape(server).total("process_resident_memory_bytes")
        for stored in older:
            client.delete_weights(stored.name)
        returned = before - Scrape(server).total("process_resident_memory_bytes")
    assert returned > sum(stored.resident_bytes for stored in older) / 2


@pytest.mark.gpu
@pytest.mark.endurance
def test_gpu_memory_comes_back(client, device):
    if device == "cpu":
        pytest.skip("measures GPU memory")
    a, w = random_rows(1, 4096), random_nvfp4(8192, 4096)
    free = []
    for _ in range(30):
        stored = client.put_weights("w", w)
        client.grouped_gemm(a, "w", [1])
        client.delete_weights("w")
        free.append(torch.cuda.mem_get_info()[0])
    assert free[0] - free[-1] < stored.resident_bytes


@pytest.mark.usefixtures("old_weights_stay")
class TestAFailedUploadLeavesTheOldWeights:
    @pytest.fixture
    def upload(self):
        return messages("w", random_nvfp4(2, 21, 48))  # 1,134 bytes

    @pytest.mark.parametrize("withheld", [1, 2], ids=["the commit", "a chunk too"])
    @pytest.mark.parametrize("how", ["cancel", "disconnect"])
    def test_interrupted(self, server, channel, stub, upload, withheld, how):
        def ended():
            return Scrape(server).total("requests_total", operation="put_weights")

        before, sent, release = ended(), threading.Event(), threading.Event()

        def stalling():
            yield from upload[:-withheld]
            sent.set()
            release.wait()

        call = stub.PutWeights.future(stalling())
        sent.wait()
        stub.Info(pb.InfoRequest())  # the server has now seen the stream, and still serves
        {"cancel": call.cancel, "disconnect": channel.close}[how]()
        release.set()
        wait_until(lambda: ended() == before + 1)

    def test_cut_short(self, stub, upload):
        with refused("INVALID_ARGUMENT", "chunk: 1100 bytes", "declares 1134"):
            stub.PutWeights(iter(upload[:-2] + upload[-1:]))

    def test_no_commit(self, stub, upload):
        with refused("INVALID_ARGUMENT", "commit: the stream ended without one"):
            stub.PutWeights(iter(upload[:-1]))

    def test_more_after_the_commit(self, stub, upload):
        with refused("INVALID_ARGUMENT", "commit: it must be the last"):
            stub.PutWeights(iter(upload + upload))

    def test_never_ending(self, stub, upload):
        with refused("INVALID_ARGUMENT", "chunk: 1234 bytes", "declares 1134"):
            stub.PutWeights(itertools.chain(upload[:-1], itertools.repeat(upload[1], 1000)))

    @pytest.mark.parametrize("part", [slice(0), slice(1, None)])
    def test_no_header(self, stub, upload, part):
        with refused("INVALID_ARGUMENT", "header: "):
            stub.PutWeights(iter(upload[part]))

    def test_two_headers(self, stub, upload):
        with refused("INVALID_ARGUMENT", "chunk: ", "between header and commit"):
            stub.PutWeights(iter(upload[:1] + upload))

    def test_data_in_the_header(self, stub, upload):
        upload[0].header.weights.matrices.data = b"x"
        with refused("INVALID_ARGUMENT", "header.weights.matrices: data"):
            stub.PutWeights(iter(upload))

    def test_a_huge_declared_size(self, stub, upload):
        upload[0].header.weights.matrices.shape[1:] = [2**30, 2**30]
        with refused("RESOURCE_EXHAUSTED", str(2**30), "--max-upload-bytes"):
            stub.PutWeights(iter(upload[:1]))

    @pytest.mark.parametrize(("byte", "said"), [(0x7F, "is nan"), (0xB8, "is -1.0")])
    def test_a_bad_scale(self, client, byte, said):
        w = random_nvfp4(2, 21, 48)
        w.scales.view(torch.uint8)[1, 20, 2] = byte
        with refused("INVALID_ARGUMENT", f"scales[1, 20, 2] {said}"):
            client.put_weights("w", w)

    @pytest.mark.parametrize(
        ("bias", "said"),
        [
            (torch.zeros(21), "bias has shape [21], not [2, 21]"),
            (torch.zeros(0), "bias has shape [0]"),
            (torch.full((2, 21), torch.inf), "bias[0, 0] is inf"),
            (random_nvfp4(2, 16), "bias must be a floating-point tensor"),
        ],
    )
    def test_a_bad_bias(self, client, bias, said):
        with refused("INVALID_ARGUMENT", said):
            client.put_weights("w", random_nvfp4(2, 21, 48), bias=bias)

    @pytest.mark.parametrize(
        ("w", "said"),
        [
            (torch.zeros(2, 8, 16), "must be NVFP4"),
            (random_nvfp4(1025, 1, 16), "1025 experts"),
            (random_nvfp4(2, 0, 16), "[2, 0, 16]"),
        ],
    )
    def test_bad_matrices(self, client, w, said):
        with refused("INVALID_ARGUMENT", "header.weights.matrices: ", said):
            client.put_weights("w", w)

    @pytest.mark.parametrize("name", ["", "two\nlines", "x" * 100_000], ids=len)
    def test_a_bad_name(self, client, name):
        with refused("INVALID_ARGUMENT", "header.name: "):
            client.put_weights(name, random_nvfp4(8, 16))
