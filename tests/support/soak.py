"""One process of a soak: a seeded mix of good calls and trouble, with every answer checked."""

import collections
import copy
import functools
import itertools
import random

import torch

from fp4serve_client import Client, Error, quantize
from fp4serve_client._messages import uploads
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from tests.support.inputs import INPUT_TYPES, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, open_channel, refused
from tests.support.wire import RawSocket, RawStream, start_of

_CASES, _K = 48, 256
MIX = {"call": 900, "hurry": 45, "bad_request": 45, "disconnect": 7, "swap": 3}


@functools.cache
def versions():
    """Two for each name, the same in every process."""
    torch.manual_seed(0)
    return {
        "w": [random_nvfp4(4, 128, _K) for _ in range(2)],
        "layer": [random_layer(4, _K, 64) for _ in range(2)],
    }


@functools.cache
def _cases():
    """Each is a method's name, its arguments, and the right answer under each version."""
    held, rng, cases = versions(), random.Random(0), []
    torch.seed()  # so that an answer which went to the wrong process is a wrong one
    for index in range(_CASES):
        sizes = [rng.choice([0, 1, 1, 2, 3, 17]) for _ in range(4)]
        a = random_rows(sum(sizes), _K, rng.choice(INPUT_TYPES))
        if sum(sizes):
            cases.append(
                ("grouped_gemm", (a, "w", sizes), [Product(a, w, sizes) for w in held["w"]])
            )
        x, *routing = random_call(rng.choice([1, 1, 2, 8]), held["layer"][0])
        call = (x if index % 3 else quantize(x), *routing)
        cases.append(("moe", ("layer", *call), [LayerOutput(w, *call) for w in held["layer"]]))
    return cases


def soak(server, index_of, seed, steps):
    """`index_of` has each version's place in `versions()`. Returns how often what happened."""
    torch.set_num_threads(1)
    engine = _Engine(server, index_of, random.Random(seed))
    for step in engine.rng.choices(list(MIX), list(MIX.values()), k=steps):
        getattr(engine, step)()
    for client in engine.clients.values():
        client.close()
    return engine.counts


class _Engine:
    def __init__(self, server, index_of, rng):
        self._server, self._index_of, self.rng = server, index_of, rng
        self.counts, self._reports = collections.Counter(), collections.deque(maxlen=1)
        self.clients = {transport: self._connect(transport) for transport in TRANSPORTS}

    def call(self, timeout=60):
        method, arguments, expected = self.rng.choice(_cases())
        out = getattr(self._any_client(), method)(*arguments, timeout=timeout)
        (version,) = (report := self._reports.pop()).versions
        expected[self._index_of[version]].check(out, f"{method} by {report.transport}")
        self.counts.update(["right", report.transport, *["batched"] * (report.batch_requests > 1)])

    def hurry(self):
        try:
            self.call(self.rng.uniform(2e-5, 1e-3))
        except Error as error:
            if error.code.name != "DEADLINE_EXCEEDED":
                raise
            self.counts["cancelled"] += 1

    def bad_request(self):
        client, (x, ids, weights) = self._any_client(), random_call(2, versions()["layer"][0])
        status, method, *arguments = self.rng.choice(
            [
                ("INVALID_ARGUMENT", client.grouped_gemm, x, "w", [1, 1, 1, 1]),
                ("INVALID_ARGUMENT", client.moe, "layer", x, ids + 4, weights),
                ("INVALID_ARGUMENT", client.moe, "layer", x[:, :16], ids, weights),
                ("NOT_FOUND", client.moe, f"absent {self.rng.random()}", x, ids, weights),
            ]
        )
        with refused(status):
            method(*arguments)
        self.counts["refused"] += 1

    def disconnect(self):
        """With calls in flight, with half a payload, with half an upload, or politely."""
        start, payload = start_of(0, random_rows(64, _K), "w", [16] * 4)
        match self.rng.choice(["socket", "stream", "upload", *TRANSPORTS]):
            case "socket":
                with RawSocket(self._server) as raw:
                    for start.id in range(8):
                        raw.send(raw.place(start, payload))
                    raw.answer()
            case "stream":
                with RawStream(self._server) as raw:
                    for start.id in range(8):
                        raw.start(copy.deepcopy(start), payload if start.id % 2 else payload[:99])
                    raw.answers(1)
            case "upload":
                begun = itertools.islice(
                    uploads.put_weights("w", random_nvfp4(4, 128, _K), None), 2
                )
                with open_channel(self._server) as channel:
                    Fp4ServiceStub(channel).PutWeights.future(begun).exception()
            case transport:
                self.clients[transport].close()
                self.clients[transport] = self._connect(transport)
        self.counts["disconnected"] += 1

    def swap(self):
        name, either = self.rng.choice(list(versions().items()))
        self._any_client().put_weights(name, self.rng.choice(either))
        self.counts["swapped"] += 1

    def _connect(self, transport):
        return Client(self._server.address, transport=transport, on_report=self._reports.append)

    def _any_client(self):
        return self.clients[self.rng.choice(TRANSPORTS)]
