"""The engine by itself, with no transport, on buffers in host and in device memory."""

import asyncio
import contextlib

import pytest
import torch
from prometheus_client import CollectorRegistry

from fp4serve_client._messages import requests
from fp4serve_kernels import quantize
from fp4serve_server.engine.engine import Engine
from fp4serve_server.engine.request import Buffer, Inputs, Location
from fp4serve_server.frontend.decode import RequestDecoder
from fp4serve_server.frontend.grpc.control import describe_server
from fp4serve_server.frontend.payloads import OffsetPayload
from fp4serve_server.frontend.validation import validate_payload
from fp4serve_server.limits import Limits, Tuning
from fp4serve_server.models.loader import Origin, Projection, WeightLoader
from fp4serve_server.models.registry import Registry
from fp4serve_server.observability.metrics import Metrics
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product
from tests.support.wire import with_payload

LIMITS = Limits(batch_rows=16, batch_bytes=1 << 20)


class Harness:
    def __init__(self, device, weights, max_wait=0.0):
        self.loader = WeightLoader(torch.zeros(0, device=device).device)
        self.registry = Registry(
            {"w": self.loader.load(self.loader.check(weights), Origin())}, 1 << 30
        )
        self.tuning = Tuning(max_wait=max_wait)

    def run(self, *calls):
        """Submit each (request, location) at once, and return their outcomes and results."""

        async def run():
            metrics = Metrics(CollectorRegistry(), describe_server(self.loader, LIMITS, "", None))
            with contextlib.closing(Engine(self.loader, LIMITS, self.tuning, metrics)) as engine:
                return await asyncio.gather(*(self._submit(engine, *call) for call in calls))

        with torch.cuda.stream(torch.cuda.Stream()) if self.is_gpu else contextlib.nullcontext():
            return asyncio.run(run())

    @property
    def is_gpu(self):
        return self.loader.device.type == "cuda"

    async def _submit(self, engine, request, location):
        message, data = with_payload(0, request)
        payload = OffsetPayload(len(data), LIMITS)
        operation = getattr(message, message.WhichOneof("action"))
        decoded = RequestDecoder(self.registry, LIMITS, payload).decode(operation)
        tensors = [
            torch.frombuffer(bytearray(data), dtype=torch.uint8),
            torch.full([decoded.results_bytes], 0xFF, dtype=torch.uint8),
        ]
        if location is Location.DEVICE:
            tensors = [each.to(self.loader.device) for each in tensors]
        elif location is Location.PINNED and self.is_gpu:
            tensors = [each.pin_memory() for each in tensors]
        source, output = (Buffer(each.data_ptr(), location) for each in tensors)
        if location is Location.DEVICE:
            inputs = Inputs(source)
            if message.HasField("moe"):
                decoded.spec.ops[0].is_unchecked = True
        else:
            inputs = validate_payload(decoded.spec.ops, {}, source, memoryview(data))
        done = asyncio.get_running_loop().create_future()
        engine.submit(decoded.spec, inputs, output, done.set_result)
        outcome = await done
        assert outcome.failure is None
        return outcome, tensors[1].cpu().view(torch.bfloat16).view(decoded.spec.ops[0].rows, -1)


@pytest.mark.parametrize("location", Location)
@pytest.mark.parametrize("rows", [5, 40])
@pytest.mark.parametrize("k", [32, 4096], ids=["gathered", "copied-in-parts"])
def test_a_gemm_runs_from_any_memory(device, location, rows, k):
    w, a, sizes = random_nvfp4(2, 24, k), random_rows(rows, k, FP4), [rows - 2, 2]
    request = requests.grouped_gemm(a, "w", sizes, None)
    ((_, out),) = Harness(device, Projection(w, None)).run((request, location))
    Product(a, w, sizes).check(out)


@pytest.mark.parametrize("packed", [False, True], ids=["16bit-x", "packed-x"])
@pytest.mark.parametrize(("tokens", "batch_requests"), [((2, 4, 5), 3), ((41, 17, 33), None)])
@pytest.mark.parametrize("hidden", [64, 2048], ids=["gathered", "copied-in-parts"])
def test_layer_calls_from_every_kind_of_memory_share_a_batch(
    device, packed, tokens, batch_requests, hidden
):
    layer, calls = random_layer(4, hidden, 32), []
    for count in tokens:
        x, ids, weights = random_call(count, layer)
        calls.append((quantize(x) if packed else x, ids.int(), weights.float()))
    submitted = zip([requests.moe("w", *call, None) for call in calls], Location, strict=True)
    results = Harness(device, layer, max_wait=0.2).run(*submitted)
    for call, (outcome, out) in zip(calls, results, strict=True):
        LayerOutput(layer, *call).check(out)
        is_apart = device != "cpu"  # A GPU cannot read pageable memory in place.
        assert batch_requests is None or outcome.batch_requests in ((1, 2) if is_apart else (3,))


def test_unchecked_ids_that_the_layer_does_not_hold_add_nothing(device):
    layer = random_layer(4, 64, 32, first_expert=4)
    x, ids, weights = random_call(6, layer, top_k=4)
    foreign = ids.int()
    foreign[:, 1] = torch.tensor([0, 3, 8, -2, 2**31 - 1, -(2**31)])
    ids[:, 1] = -1
    request = requests.moe("w", x, foreign, weights, None)
    ((_, out),) = Harness(device, layer).run((request, Location.DEVICE))
    LayerOutput(layer, x, ids, weights).check(out)
