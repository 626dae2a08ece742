"""The stream writes a result straight into an `out` that nobody reads after a failure."""

import math
import types

import torch

from fp4serve_client import Client
from fp4serve_client._messages import requests
from fp4serve_client._transport import stream
from fp4serve_client._transport.base import run
from tests.support.layers import random_call, random_layer


def scratch_request(call):
    request = requests.moe("scratch", *call, None, torch.zeros_like(call[0]))
    request.out_is_scratch = True
    return request


def test_a_scratch_result_needs_no_tensor_of_its_own(server, monkeypatch):
    layer = random_layer(4, 32, 16)
    with Client(server.address, transport="stream") as client:
        client.put_weights("scratch", layer)
        calls = [random_call(tokens, layer) for tokens in (3, 20_000)]  # One takes two chunks.
        expected = [client.moe("scratch", *call) for call in calls]
        monkeypatch.delattr(stream, "new_result")
        for call, right in zip(calls, expected, strict=True):
            request = scratch_request(call)
            run(client._call_layer("scratch", request, None, 60))
            assert torch.equal(request.out, right)


def test_a_chunk_that_comes_after_its_call_has_ended_is_not_written():
    request = scratch_request(random_call(2, random_layer(4, 32, 16)))
    request.expect_results({})
    call = stream.StreamCall(types.SimpleNamespace(cancel=lambda *_: None), 1, request)
    spec = types.SimpleNamespace(results=request.expected, results_bytes=request.results_room)
    response, row = types.SimpleNamespace(spec=spec, tensors=[]), b"\1" * request.out[0].nbytes
    call.receive(response, row)
    call.release(math.inf)
    assert call.receive(response, row) is None
    assert request.out.bool().all(1).tolist() == [True, False]
