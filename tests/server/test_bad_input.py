"""Each bad request gets a status that names its field, launches nothing, and harms nothing."""

import math
import pickle
import subprocess
import sys

import grpc
import pytest
import torch

from fp4serve_client import Client, Error
from fp4serve_client._messages import requests
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.status import status_of
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, refused
from tests.support.wire import change

METHODS = pb.DESCRIPTOR.services_by_name["Fp4Service"].methods_by_name
SIZES = [1, 3]
HALVES = {"a.dtype": pb.DTYPE_FLOAT16, "a.scales": b"", "a.global_scales": []}
INLINE = "inline_weights.matrices"

# Changes to a good problem, with FP4 activations [4, 32] and inline weights [2, 8, 32].
INVALID = [
    ({"a.data": bytes(63)}, "a: data has 63 bytes, but DTYPE_NVFP4 of shape [4, 32] needs 64"),
    ({"a.scales": bytes(9)}, "a: scales has 9 bytes"),
    (HALVES, "a: data has 64 bytes, but DTYPE_FLOAT16 of shape [4, 32] needs 256"),
    ({"a.shape": [2**31 - 1, 32]}, "a: data has 64 bytes"),
    ({"a.shape": [4, 24]}, "a: shape is [4, 24], not [..., rows, K] with K a positive multiple"),
    ({"a.shape": [4, 0]}, "a: shape is [4, 0]"),
    ({"a.shape": [-4, -32]}, "a: shape is [-4, -32]"),
    ({"a.shape": [2**62, 32]}, f"a: shape is [{2**62}, 32]"),
    ({"a.shape": [1] * 50_000}, "a: shape has 50000 dimensions"),
    ({"a.shape": [1, 4, 32]}, "a must be [rows, K]"),
    ({"a.shape": [8, 16]}, "a has K = 16, but the weights have K = 32"),
    ({**HALVES, "a.shape": [4, 8]}, "a has K = 8, but the weights have K = 32"),
    ({"a.offset": 16}, "a: offset is 16, but only Compute takes offsets"),
    ({"a.dtype": 99}, "a: dtype is 99"),
    ({"a.dtype": 0}, "a: dtype is DTYPE_UNSPECIFIED"),
    ({"a.dtype": pb.DTYPE_FLOAT16}, "a: global_scales is set, but dtype is DTYPE_FLOAT16"),
    ({**HALVES, "a.dtype": pb.DTYPE_FLOAT32, "a.data": bytes(512)}, "not torch.float32"),
    ({"a.scales": bytes(7) + b"\xb8"}, "a: scales[3, 1] is -1.0"),
    ({"a.global_scales": []}, "a: global_scales has 0 values"),
    ({"a.global_scales": [-2]}, "a: global_scale is -2.0"),
    ({"a.global_scales": [math.nan]}, "a: global_scale is nan"),
    ({"group_sizes": [5, -1]}, "group_sizes[1] is -1"),
    ({"group_sizes": [1, 2]}, "group_sizes add up to 3, but a has 4 rows"),
    ({"group_sizes": [2**32 + 1, 3]}, f"group_sizes add up to {2**32 + 4}"),
    ({"group_sizes": [4]}, "group_sizes has 1 entries, for 2 experts: to use one expert alone"),
    ({"group_sizes": []}, "group_sizes has 0 entries"),
    ({"expert": 0}, "expert and group_sizes are both set"),
    ({"group_sizes": [], "expert": 2}, "expert is 2, but the weights hold experts 0 to 1"),
    ({"group_sizes": [], "expert": -1}, "expert is -1"),
    ({"out_dtype": pb.DTYPE_NVFP4}, "out_dtype: dtype is DTYPE_NVFP4"),
    ({"out_dtype": 99}, "out_dtype: dtype is 99"),
    ({"weights_name": "x" * 100_000}, "weights_name: a name needs 1 to 256 characters, not 100000"),
    ({f"{INLINE}.data": b""}, f"{INLINE}: data has 0 bytes"),
    ({f"{INLINE}.scales": b"\x7f" * 32}, "inline_weights: weights.scales[0, 0, 0] is nan"),
    ({f"{INLINE}.scales": b"\xc0" * 32}, f"{INLINE}: scales[0, 0, 0] is -2.0"),
    ({f"{INLINE}.global_scales": [1, math.inf]}, f"{INLINE}: global_scale[1] is inf"),
    ({f"{INLINE}.global_scales": [1, 1, 1]}, f"{INLINE}: global_scales has 3 values"),
    ({"inline_weights.bias.shape": [2, 8]}, "inline_weights.bias: dtype is DTYPE_UNSPECIFIED"),
]


@pytest.fixture(autouse=True)
def _harmless(server, client):
    before = Scrape(server).total("kernel_launches_total")
    yield
    a, w = random_rows(4, 32), random_nvfp4(2, 8, 32)
    Product(a, w, SIZES).check(client.grouped_gemm(a, w, SIZES))
    assert Scrape(server).total("kernel_launches_total") == before + 1


@pytest.fixture
def good():
    return requests.grouped_gemm(
        random_rows(4, 32, FP4), random_nvfp4(2, 8, 32), SIZES, None
    ).whole()


@pytest.mark.parametrize(("changes", "said"), INVALID, ids=[said for _, said in INVALID])
def test_one_invalid_problem_refuses_the_request(stub, good, changes, said):
    good.problems.append(good.problems[0])
    for path, value in changes.items():
        change(good.problems[1], path, value)
    with refused("INVALID_ARGUMENT", "problems[1]", said):
        stub.GroupedGemm(good)


def test_no_weights(stub, good):
    good.problems[0].ClearField("inline_weights")
    with refused("INVALID_ARGUMENT", "neither weights_name nor inline_weights"):
        stub.GroupedGemm(good)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_unknown_name(client):
    client.put_weights("up", random_nvfp4(8, 32))
    with refused(
        "NOT_FOUND", "problems[0].weights_name: no weights are named 'upp'", "holds 1, such as 'up'"
    ):
        client.grouped_gemm(random_rows(4, 32), "upp", SIZES)


@pytest.mark.parametrize("count", [0, 1025])
def test_too_few_or_too_many_problems(stub, good, count):
    with refused("INVALID_ARGUMENT", f"problems: there are {count}"):
        stub.GroupedGemm(pb.GroupedGemmRequest(problems=list(good.problems) * count))


@pytest.mark.parametrize("method", METHODS)
def test_malformed_protobuf(channel, method):
    with refused("INVALID_ARGUMENT", f"4 bytes are not a valid {method}Request"):
        channel.unary_unary(f"/fp4serve.v1.Fp4Service/{method}")(b"\x0a\xff\xff\xff")


@pytest.mark.parametrize("method", [name for name in METHODS if name != "Compute"])
def test_a_call_with_no_message(channel, method):
    with refused("INVALID_ARGUMENT", "header" if method == "PutWeights" else f"{method}Request"):
        channel.stream_unary(f"/fp4serve.v1.Fp4Service/{method}")(iter([]), timeout=30)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_small_request_for_a_huge_result(client, transport):
    limit, first_over = (64 << 20, 33) if transport == "unary" else (1 << 30, 536)
    client.put_weights("wide", random_nvfp4(100_000, 16))
    with refused("RESOURCE_EXHAUSTED", "[100000, 100000]", "20000000000 bytes", str(limit)):
        client.grouped_gemm(random_rows(100_000, 16, FP4), "wide", [100_000])
    with refused("RESOURCE_EXHAUSTED", f"problems[{first_over}]"):
        client.gemm_batch([(random_rows(10, 16), "wide")] * 1000)


@pytest.mark.parametrize("transport", ["unary"])
def test_a_request_over_the_limit(client):
    with refused("RESOURCE_EXHAUSTED", str(64 << 20)):
        client.grouped_gemm(torch.zeros(2**20, 32).half(), random_nvfp4(1, 32), [2**20])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_request_too_large_to_encode(client):
    a = random_rows(1, 1024).expand(2**19, -1)
    with refused("RESOURCE_EXHAUSTED", f"{2**31} bytes"):
        client.gemm_batch([(a, "w")] * 2)
    with refused("RESOURCE_EXHAUSTED", f"{2**30 + 576} bytes"):
        client.grouped_gemm(a, random_nvfp4(1, 1024), [len(a)])


def test_running_out_of_memory_is_no_internal_error(device):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8, device=device)
    assert status_of(caught.value)[0] == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_compression_is_off(stub, good):
    with refused("UNIMPLEMENTED", "gzip"):
        stub.GroupedGemm(good, compression=grpc.Compression.Gzip)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"a": torch.zeros(4, 32, dtype=torch.int8)}, "a: torch.int8"),
        ({"a": [[0.0] * 32]}, "a: expected a tensor or an NVFP4Tensor, not list"),
        ({"weights": None}, "weights: expected"),
        ({"weights": torch.zeros(2, 8, 32)}, "see quantize()"),
        ({"group_sizes": [1.0, 3.0]}, "group_sizes: "),
        ({"group_sizes": 4}, "group_sizes: "),
        ({"group_sizes": [2**70, 0]}, "group_sizes: "),
        ({"out_dtype": "bf16"}, "out_dtype: 'bf16'"),
        ({"timeout": "5"}, "timeout: "),
        ({"timeout": math.nan}, "timeout: "),
        ({"a": torch.zeros(()).half()}, "a must be [rows, K]"),
    ],
)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_bad_arguments_to_the_client(client, changes, said):
    arguments = {"a": random_rows(4, 32), "weights": random_nvfp4(2, 8, 32), "group_sizes": SIZES}
    with refused("INVALID_ARGUMENT", said):
        client.grouped_gemm(**arguments | changes)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"transport": "tcp"}, "transport is 'tcp'"),
        ({"on_report": []}, "on_report must be a function, not list"),
        ({"credentials": "secret"}, "credentials must be Credentials, not str"),
        ({"retry_seconds": None}, "retry_seconds must be a number, not NoneType"),
        ({"retry_seconds": -1}, "retry_seconds is -1"),
    ],
)
def test_bad_options_of_the_client(server, options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        Client(server.address, **options)


def test_an_endless_timeout_and_a_closed_client(server):
    with Client(server.address) as client:
        assert client.list_weights(timeout=math.inf) == []
    with refused("CANCELLED", "closed"):
        client.list_weights()
    with refused("CANCELLED", "closed"):
        client.grouped_gemm(random_rows(4, 32), "w", SIZES)


def test_an_error_survives_pickling(server):
    with Client(server.address) as client, pytest.raises(Error) as caught:
        client.delete_weights("none")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert copy.code == grpc.StatusCode.NOT_FOUND
    assert str(copy) == "NOT_FOUND: name: no weights are named 'none': the server holds none"


def test_the_first_refusal_of_a_value_imports_nothing():
    """An import would hold up the server's event loop."""
    program = """if 1:
        import contextlib, sys, torch
        from fp4serve_kernels._moe.call import check_ids
        before = set(sys.modules)
        with contextlib.suppress(ValueError):
            sys.exit(check_ids(torch.tensor([[0, 9]]), range(4)) or "it was not refused")
        assert set(sys.modules) == before
    """
    subprocess.run([sys.executable, "-c", program], check=True)
