"""Right answers, through the client and a real server process."""

import dataclasses
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from fp4serve_client import NVFP4Tensor
from fp4serve_client._messages import requests
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from tests.support.inputs import (
    DISGUISES,
    FP4,
    INPUT_TYPES,
    OUTPUT_TYPES,
    random_nvfp4,
    random_rows,
)
from tests.support.layers import random_call, random_layer
from tests.support.reference import Product
from tests.support.server import TRANSPORTS

SIZES = [0, 1, 70, 0, 9]
ROWS = sum(SIZES)


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.mark.parametrize("dtype", [None, *OUTPUT_TYPES], ids=str)
@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_resident_weights_with_bias(client, kind, dtype):
    a, w, bias = random_rows(ROWS, 80, kind), random_nvfp4(5, 67, 80), torch.randn(5, 67).half()
    client.put_weights("up", w, bias=bias)
    out = client.grouped_gemm(a, "up", SIZES, out_dtype=dtype)
    assert out.dtype == (dtype or (torch.bfloat16 if kind == FP4 else kind))
    Product(a, w, SIZES, bias).check(out)


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_inline_weights_give_the_same_bits_and_are_not_kept(client, kind):
    a, w = random_rows(ROWS, 96, kind), random_nvfp4(5, 33, 96)
    out = client.grouped_gemm(a, w, torch.tensor(SIZES))
    Product(a, w, SIZES).check(out)
    assert client.list_weights() == []
    client.put_weights("up", w)
    assert torch.equal(client.grouped_gemm(a, "up", SIZES), out)


def test_results_that_are_made_in_advance_are_each_calls_own_and_follow_the_weights(client):
    """A client makes them as the last call of the same form had them."""
    kept = []
    for n in (8, 40, 24, 150_000, 8):  # the widest come in two chunks
        client.put_weights("w", w := random_nvfp4(n, 16))
        for a in [random_rows(4, 16) for _ in range(5)]:
            kept.append((Product(a, w, [4]), client.grouped_gemm(a, "w", [4])))
    for product, out in kept:
        product.check(out)


def test_pairs_of_different_shapes_share_a_launch(client, reports):
    experts, single, inline = random_nvfp4(3, 40, 64), random_nvfp4(1, 16), random_nvfp4(129, 48)
    versions = [client.put_weights(*named).version for named in [("e", experts), ("s", single)]]
    rows = [random_rows(5, 64, FP4), random_rows(1, 16), random_rows(90, 48), random_rows(0, 64)]
    outs = client.gemm_batch(list(zip(rows, [("e", 2), "s", inline, ("e", 0)], strict=True)))
    for a, b, out in zip(rows, [experts[2], single, inline, experts[0]], outs, strict=True):
        Product(a, b, [a.shape[0]]).check(out)
    on_a_b200 = client.info().kernels[0].startswith("sm100")  # packed rows have their own kernel
    assert len(reports[0].kernels) == 1 + on_a_b200
    assert reports[0].versions == (*versions, "", versions[0])
    assert client.gemm_batch([]) == []


def test_the_most_problems_and_groups(client):
    pairs = [(random_rows(1, 16, FP4), random_nvfp4(3, 16)) for _ in range(1024)]
    for (a, b), out in zip(pairs, client.gemm_batch(pairs), strict=True):
        Product(a, b, [1]).check(out)
    a, w = random_rows(1024, 32), random_nvfp4(1024, 8, 32)
    Product(a, w, [1] * 1024).check(client.grouped_gemm(a, w, [1] * 1024))


@pytest.mark.parametrize("kind", INPUT_TYPES, ids=str)
def test_no_rows(client, reports, kind):
    out = client.grouped_gemm(random_rows(0, 32, kind), random_nvfp4(2, 8, 32), [0, 0])
    assert out.shape == (0, 8)
    assert reports[0].kernels == ()


def test_a_result_of_exactly_the_limit(client):
    a, w = random_rows(4096, 16), random_nvfp4(4096, 16)
    out = client.grouped_gemm(a, w, [4096], out_dtype=torch.float32)
    assert out.nbytes == client.info().limits.max_message_bytes
    Product(a[-50:], w, [50]).check(out[-50:])


def test_inputs_may_be_anywhere_and_strided(client, device):
    a = random_rows(64, 12, device=device).T[::2].requires_grad_()
    whole = random_nvfp4(2, 20, 64, device=device)
    w = NVFP4Tensor(whole.data[:, ::2], whole.scales[:, ::2], whole.global_scale)
    client.put_weights("w", w)
    out = client.grouped_gemm(a, "w", torch.tensor([2, 4], device=device))
    assert out.device == a.device
    Product(a.detach(), w, [2, 4]).check(out)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_inputs_whose_values_are_not_at_their_address(client, disguise):
    a, w, bias = random_rows(3, 32), random_nvfp4(2, 8, 32), torch.randn(2, 8)
    client.put_weights("w", w, bias=disguise(bias))
    Product(a, w, [1, 2], bias).check(client.grouped_gemm(disguise(a), "w", [1, 2]))
    client.put_weights("layer", layer := random_layer(4, 32, 16))
    given = random_call(5, layer)
    assert torch.equal(client.moe("layer", *map(disguise, given)), client.moe("layer", *given))


def test_a_client_outlasts_the_inference_mode_of_its_first_call(client):
    a, w = random_rows(32, 3).T, random_nvfp4(8, 32)
    with torch.inference_mode():
        first = client.grouped_gemm(a, w, [3])
    assert torch.equal(client.grouped_gemm(a, w, [3]), first)


def test_a_nan_activation_scale_is_accepted_and_stays_in_its_row(client):
    a = random_rows(3, 32, FP4)
    a.scales.view(torch.uint8)[1, 0] = 0x7F
    out = client.grouped_gemm(a, random_nvfp4(4, 32), [3])
    assert out.isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]


def test_a_request_written_by_hand_from_the_protocol(stub):
    """Even k is the low nibble: the row is 1, 0, 1, 0... and the weights are 6, -0.5, 6..."""
    row = {"dtype": "DTYPE_FLOAT16", "shape": [1, 16], "data": struct.pack("<16e", *[1, 0] * 8)}
    matrix = {"dtype": "DTYPE_NVFP4", "shape": [1, 16], "data": b"\x97" * 8, "scales": b"\x40"}
    bias = {"dtype": "DTYPE_FLOAT32", "shape": [1], "data": struct.pack("<f", 0.5)}
    weights = {"matrices": {**matrix, "global_scales": [0.25]}, "bias": bias}
    problem = {"a": row, "expert": 0, "inline_weights": weights, "out_dtype": "DTYPE_FLOAT32"}
    (result,) = stub.GroupedGemm(pb.GroupedGemmRequest(problems=[problem])).results
    assert struct.unpack("<f", result.out.data) == (8 * 6 * 2 * 0.25 + 0.5,)


def test_a_unary_request_like_an_earlier_one_is_still_judged_by_its_own_bytes(client, stub):
    client.put_weights("w", w := random_nvfp4(8, 16))
    for a in [random_rows(2, 16, FP4) for _ in range(2)]:
        a = NVFP4Tensor(a.data, a.scales, 1.0)
        request = requests.grouped_gemm(a, "w", [2], torch.float32).whole()
        (result,) = stub.GroupedGemm(request).results
        out = torch.frombuffer(bytearray(result.out.data), dtype=torch.float32)
        Product(a, w, [2]).check(out.view(2, 8))
    sent = request.problems[0].a
    sent.data, sent.scales = sent.data[:-1], sent.data[-1:] + sent.scales
    with pytest.raises(grpc.RpcError, match=r"problems\[0\].a.*data has 15 bytes"):
        stub.GroupedGemm(request)


def test_a_report_accounts_for_part_of_the_round_trip(client, reports, transport):
    client.put_weights("up", random_nvfp4(5, 256, 512))
    began = time.perf_counter()
    client.grouped_gemm(random_rows(ROWS, 512), "up", SIZES)
    elapsed = time.perf_counter() - began
    stages = dataclasses.astuple(reports[0].timings)
    assert min(stages) > 0
    assert sum(stages) < elapsed
    assert reports[0].kernels[0] in client.info().kernels
    assert (reports[0].transport, reports[0].batch_requests) == (transport, 1)


def test_concurrent_callers_each_get_their_own_answer(client):
    w = random_nvfp4(2, 96, 128)
    client.put_weights("w", w)
    calls = [(random_rows(3 * i, 128, INPUT_TYPES[i % 3]), [i, 2 * i]) for i in range(1, 100)]
    with ThreadPoolExecutor(8) as pool:
        outs = pool.map(lambda call: client.grouped_gemm(call[0], "w", call[1]), calls)
        for (a, sizes), out in zip(calls, outs, strict=True):
            Product(a, w, sizes).check(out)
