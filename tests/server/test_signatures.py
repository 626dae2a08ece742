"""The cache of decoded requests."""

import torch

from fp4serve_client._messages import requests
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.frontend.decode import FEW_PROBLEMS, RequestDecoder, SignatureCache
from fp4serve_server.frontend.payloads import OffsetPayload
from fp4serve_server.limits import Limits
from fp4serve_server.models.loader import Origin, Projection, WeightLoader
from fp4serve_server.models.registry import Registry
from tests.support.inputs import random_nvfp4, random_rows


def decoded(problems, rows=1):
    loader, limits = WeightLoader(torch.device("cpu")), Limits()
    weights = loader.load(loader.check(Projection(random_nvfp4(8, 16), None)), Origin())
    request = requests.gemm_batch([(random_rows(rows, 16), "w")] * problems, None)
    message = pb.ComputeRequest.FromString(request.message)
    payload = OffsetPayload(message.payload_bytes, limits)
    decoder = RequestDecoder(Registry({"w": weights}, 1 << 30), limits, payload)
    return decoder.decode(message.grouped_gemm)


def most_entries(request):
    cache, sizes = SignatureCache(), []
    for signature in range(20_000):
        assert cache.get_or_decode(signature, lambda: request) is request
        sizes.append(len(cache))
    return max(sizes[:10_000]), max(sizes[10_000:])


def test_thousands_of_small_requests_fit_before_and_after_the_cache_has_been_emptied():
    assert min(most_entries(decoded(1))) >= 4096


def test_large_requests_cannot_fill_memory_with_ever_new_signatures():
    """An entry of this many problems takes about 80 KiB."""
    assert 0 < max(most_entries(decoded(FEW_PROBLEMS))) * (80 << 10) <= 32 << 20


def test_the_plans_of_many_rows_count_too():
    """A merged plan may keep an int64 position and a float32 scale for each of its 8,192 rows."""
    assert 0 < max(most_entries(decoded(2, rows=4096))) * 8192 * 12 <= 32 << 20
