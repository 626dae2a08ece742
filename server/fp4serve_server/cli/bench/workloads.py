"""The calls that the load generator makes, and the weights that it uploads for them."""

import contextlib
import re
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import grpc
import numpy as np
import torch
from torch import Tensor

from fp4serve_client import Client, Error, MoELayer, NVFP4Tensor, quantize
from fp4serve_kernels.runtime import Reference, check_roughly, random_nvfp4
from fp4serve_server.cli.bench.reference import random_tokens, token_reference
from fp4serve_server.cli.bench.shapes import GemmShape, MoEShape

_CHECKED_ROWS = 4
# A store keeps the weights of a run that is killed, so their name says when they may be deleted.
_TEMPORARY_NAME = re.compile(r"fp4serve-bench-[0-9a-f]{8}-until-([0-9]+)")
_SPARE_SECONDS = 900  # This allows for the upload, and for clocks that differ.


class Workload(NamedTuple):
    """Calls to the resident weights `name`. A GEMM gets packed FP4, and a layer uniform routing."""

    name: str
    shape: GemmShape | MoEShape
    dtype: torch.dtype = torch.bfloat16
    first_expert: int = 0
    reroutes: bool = False  # A GEMM's group sizes are drawn again for each call.

    @property
    def rows(self) -> int:
        shape = self.shape
        return shape.tokens if isinstance(shape, MoEShape) else sum(shape.group_sizes)

    def calls(self, client: Client) -> Iterator[Callable[[], Tensor]]:
        """Yield calls for ever. Each one's routing is drawn here, so that is not timed."""
        shape = self.shape
        if isinstance(shape, GemmShape):
            a = random_nvfp4(self.rows, shape.k)
            while True:
                sizes = shape.group_sizes
                if self.reroutes:
                    sizes = _uniform_sizes(self.rows, len(sizes))
                yield partial(client.grouped_gemm, a, self.name, sizes, out_dtype=self.dtype)
        x, ids, weights = random_tokens(shape, self.dtype)
        sent = quantize(x) if shape.packed else x
        # torch would take longer to draw the routing than the server takes to answer.
        random = np.random.default_rng(int(torch.randint(1 << 62, ())))
        drawn = ids.numpy()
        while True:
            scores = random.random((shape.tokens, shape.experts), np.float32)
            chosen = scores.argpartition(shape.top_k - 1)[:, : shape.top_k]
            np.add(chosen, self.first_expert, drawn, casting="unsafe")
            yield partial(client.moe, self.name, sent, ids, weights, out_dtype=self.dtype)


def resident(client: Client, name: str, rows: int, top_k: int, dtype: torch.dtype) -> Workload:
    """Make a workload for weights that the server already holds."""
    info = next((each for each in client.list_weights() if each.name == name), None)
    if info is None:
        raise Error(grpc.StatusCode.NOT_FOUND, f"--weights: no weights are named {name!r}")
    experts, n, k = info.shape
    if info.layer:
        shape = MoEShape(rows, experts, min(top_k, experts), k, n)
        return Workload(name, shape, dtype, info.layer.first_expert)
    return Workload(name, GemmShape(_uniform_sizes(rows, experts), n, k), dtype, reroutes=True)


@contextlib.contextmanager
def uploaded(
    client: Client,
    shape: GemmShape | MoEShape,
    dtype: torch.dtype = torch.bfloat16,
    seconds: float = 0,
) -> Iterator[Workload]:
    """Upload random weights for a block of so many seconds, and check one call on the CPU."""
    expiry = int(time.time() + seconds + _SPARE_SECONDS)
    name = f"fp4serve-bench-{secrets.token_hex(4)}-until-{expiry}"
    with contextlib.ExitStack() as cleanup:
        if isinstance(shape, GemmShape):
            w = _random_experts(*shape.weights)
            cleanup.enter_context(_holding(client, name, w))
            a = random_nvfp4(sum(shape.group_sizes), shape.k)
            rows = min(_CHECKED_ROWS, shape.group_sizes[-1])
            out = client.grouped_gemm(a, name, shape.group_sizes, out_dtype=dtype)
            Reference(a[-rows:], w[-1:], [rows]).check(out[-rows:], "the server")
        else:
            _, (experts, hidden, intermediate) = shape.projections
            gate, up = (_random_experts(experts, intermediate, hidden) for _ in range(2))
            layer = MoELayer(gate=gate, up=up, down=_random_experts(experts, hidden, intermediate))
            cleanup.enter_context(_holding(client, name, layer))
            x, ids, weights = random_tokens(shape, dtype)
            sent = quantize(x) if shape.packed else x
            token = sent[-1:].dequantize()[0] if isinstance(sent, NVFP4Tensor) else x[-1]
            expected = token_reference(layer, token, ids[-1], weights[-1])
            check_roughly(client.moe(name, sent, ids, weights)[-1], expected, "the server")
        yield Workload(name, shape, dtype)


def delete_expired(client: Client) -> None:
    """Delete the weights that earlier runs have left behind."""
    for each in client.list_weights():
        temporary = _TEMPORARY_NAME.fullmatch(each.name)
        if temporary and int(temporary[1]) < time.time():
            with contextlib.suppress(Error):  # Another run may be doing the same.
                client.delete_weights(each.name)


@contextlib.contextmanager
def _holding(client: Client, name: str, weights: NVFP4Tensor | MoELayer) -> Iterator[None]:
    try:
        client.put_weights(name, weights)
        yield
    except BaseException:
        with contextlib.suppress(Error):  # An interrupted upload may or may not have taken effect.
            client.delete_weights(name)
        raise
    client.delete_weights(name)


def _random_experts(count: int, n: int, k: int) -> NVFP4Tensor:
    """The experts differ only in their scales, since gigabytes of random codes take a minute."""
    one = random_nvfp4(n, k)
    data, scales = (each.expand(count, -1, -1) for each in (one.data, one.scales))
    return NVFP4Tensor(data, scales, (1 + torch.rand(count)) / 16)


def _uniform_sizes(rows: int, experts: int) -> list[int]:
    return torch.randint(experts, (rows,)).bincount(minlength=experts).tolist()
