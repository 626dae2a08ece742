"""What a load generator sends, and weights to send it to."""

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
from fp4serve_server.cli.bench.shapes import LayerShape, Shape
from fp4serve_server.cli.bench.truth import layer_output

_CHECKED_ROWS = 4  # of each group


class Workload(NamedTuple):
    """GEMMs are sent packed FP4. Layers are sent uniform routing."""

    name: str  # of resident weights
    shape: Shape | LayerShape
    dtype: torch.dtype = torch.bfloat16
    first_expert: int = 0
    reroutes: bool = False  # whether a GEMM's group sizes are drawn afresh too

    @property
    def rows(self) -> int:
        shape = self.shape
        return shape.tokens if isinstance(shape, LayerShape) else sum(shape.group_sizes)

    def calls(self, client: Client) -> Iterator[Callable[[], Tensor]]:
        """Without end. Routing is drawn afresh for each, before it is timed."""
        if isinstance(shape := self.shape, Shape):
            a, sizes = random_nvfp4(self.rows, shape.k), shape.group_sizes
            while True:
                if self.reroutes:
                    sizes = _group_sizes(self.rows, len(sizes))
                yield partial(client.grouped_gemm, a, self.name, sizes, out_dtype=self.dtype)
        x, (ids, weights), random = (
            _tokens(shape, self.dtype),
            _routing(shape),
            np.random.default_rng(),
        )
        drawn, k = ids.numpy(), shape.top_k
        while True:  # torch would take longer over this than the server takes over a call
            ranked = random.random((shape.tokens, shape.experts), np.float32).argpartition(k - 1)
            np.add(ranked[:, :k], self.first_expert, drawn, casting="unsafe")
            yield partial(client.moe, self.name, x, ids, weights, out_dtype=self.dtype)


def resident(client: Client, name: str, rows: int, top_k: int, dtype: torch.dtype) -> Workload:
    """For what the server holds already."""
    held = next((each for each in client.list_weights() if each.name == name), None)
    if held is None:
        raise Error(grpc.StatusCode.NOT_FOUND, f"--weights: no weights are named {name!r}")
    experts, n, k = held.shape
    if held.layer:
        shape = LayerShape(rows, experts, min(top_k, experts), k, n)
        return Workload(name, shape, dtype, held.layer.first_expert)
    return Workload(name, Shape(_group_sizes(rows, experts), n, k), dtype, reroutes=True)


@contextlib.contextmanager
def uploaded(
    client: Client, shape: Shape | LayerShape, dtype: torch.dtype = torch.bfloat16
) -> Iterator[Workload]:
    """Random weights under a name of their own, which have given one right answer."""
    work = Workload(f"bench-{secrets.token_hex(4)}", shape, dtype)
    weights: NVFP4Tensor | MoELayer
    if isinstance(shape, Shape):
        weights = _experts(len(shape.group_sizes), shape.n, shape.k)
    else:
        gate, up = (_experts(shape.experts, shape.inner, shape.hidden) for _ in range(2))
        weights = MoELayer(gate=gate, up=up, down=_experts(shape.experts, *gate.shape[:0:-1]))
    client.put_weights(work.name, weights)
    try:
        _check(client, work, weights)
        yield work
    finally:
        client.delete_weights(work.name)


def _experts(count: int, n: int, k: int) -> NVFP4Tensor:
    """Copies of one matrix, each with its own scale: gigabytes of random ones take a minute."""
    one = random_nvfp4(n, k)
    data, scales = (each.expand(count, -1, -1) for each in (one.data, one.scales))
    return NVFP4Tensor(data, scales, (1 + torch.rand(count)) / 16)


def _tokens(shape: LayerShape, dtype: torch.dtype) -> Tensor | NVFP4Tensor:
    tokens: Tensor = torch.randn(shape.tokens, shape.hidden) / shape.hidden**0.5
    return quantize(tokens) if shape.packed else tokens.to(dtype)


def _group_sizes(rows: int, experts: int) -> list[int]:
    return torch.randint(experts, (rows,)).bincount(minlength=experts).tolist()


def _routing(shape: LayerShape) -> tuple[Tensor, Tensor]:
    weights, ids = torch.rand(shape.tokens, shape.experts).topk(shape.top_k)
    return ids.int(), weights / shape.top_k


def _check(client: Client, work: Workload, weights: NVFP4Tensor | MoELayer) -> None:
    """A few rows, since the reference runs on the CPU."""
    if isinstance(shape := work.shape, LayerShape):
        assert isinstance(weights, MoELayer)
        x, (ids, factors) = _tokens(shape, work.dtype), _routing(shape)
        out = client.moe(work.name, x, ids, factors)
        token = (x[-1:].dequantize() if isinstance(x, NVFP4Tensor) else x)[-1]
        check_roughly(out[-1], layer_output(weights, token, ids[-1], factors[-1]), "the server")
        return
    assert isinstance(weights, NVFP4Tensor)
    a = random_nvfp4(work.rows, shape.k)
    out = client.grouped_gemm(a, work.name, shape.group_sizes, out_dtype=work.dtype)
    last = slice(-min(_CHECKED_ROWS, shape.group_sizes[-1]), None)
    Reference(a[last], weights[-1:], [len(out[last])]).check(out[last], "the server")
