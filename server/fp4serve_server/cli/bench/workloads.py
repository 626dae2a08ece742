"""The calls that the load generator makes, and the weights that it uploads for them."""

import contextlib
import secrets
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
    client: Client, shape: GemmShape | MoEShape, dtype: torch.dtype = torch.bfloat16
) -> Iterator[Workload]:
    """Upload random weights for the block, and check a few rows of one call on the CPU."""
    name = f"bench-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        if isinstance(shape, GemmShape):
            w = _random_experts(*shape.weights)
            client.put_weights(name, w)
            cleanup.callback(client.delete_weights, name)
            a = random_nvfp4(sum(shape.group_sizes), shape.k)
            rows = min(_CHECKED_ROWS, shape.group_sizes[-1])
            out = client.grouped_gemm(a, name, shape.group_sizes, out_dtype=dtype)
            Reference(a[-rows:], w[-1:], [rows]).check(out[-rows:], "the server")
        else:
            _, (experts, hidden, intermediate) = shape.projections
            gate, up = (_random_experts(experts, intermediate, hidden) for _ in range(2))
            layer = MoELayer(gate=gate, up=up, down=_random_experts(experts, hidden, intermediate))
            client.put_weights(name, layer)
            cleanup.callback(client.delete_weights, name)
            x, ids, weights = random_tokens(shape, dtype)
            sent = quantize(x) if shape.packed else x
            token = sent[-1:].dequantize()[0] if isinstance(sent, NVFP4Tensor) else x[-1]
            expected = token_reference(layer, token, ids[-1], weights[-1])
            check_roughly(client.moe(name, sent, ids, weights)[-1], expected, "the server")
        yield Workload(name, shape, dtype)


def _random_experts(count: int, n: int, k: int) -> NVFP4Tensor:
    """The experts differ only in their scales, since gigabytes of random codes take a minute."""
    one = random_nvfp4(n, k)
    data, scales = (each.expand(count, -1, -1) for each in (one.data, one.scales))
    return NVFP4Tensor(data, scales, (1 + torch.rand(count)) / 16)


def _uniform_sizes(rows: int, experts: int) -> list[int]:
    return torch.randint(experts, (rows,)).bincount(minlength=experts).tolist()
