"""The host benchmark: how long a warm in-process call keeps its caller, outside any graph."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch

from fp4serve_kernels import grouped_gemm, moe, prepare
from fp4serve_kernels.runtime import random_nvfp4
from fp4serve_server.cli.bench import humming_peer, layers, peers
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, SHAPES
from fp4serve_server.cli.bench.timing import Launch, Outcome

_CALLS = 50  # in a burst: too few to fill the GPU's queue of about 1,000 launches, and so to wait
_BURSTS = 31

_Makers = Iterator[tuple[str, Callable[[], Launch]]]


def measure(name: str, device: torch.device, dtype: torch.dtype, kernel: str | None) -> Outcome:
    """A name that ends in `_out` is given its output. The others allocate it."""
    outcome, launches = Outcome(), {}
    for who, make in (_layer if name in LAYER_SHAPES else _gemms)(name, device, dtype, kernel):
        with outcome.attempt(who):
            launch = make()
            launch()
            launches[who] = launch
    turns = [[_burst(launch, device) for launch in launches.values()] for _ in range(_BURSTS)]
    for who, *seconds in zip(launches, *turns, strict=True):
        outcome.times[who] = 1e6 * statistics.median(seconds) / _CALLS
    return outcome


def _burst(launch: Launch, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        launch()
    taken = time.perf_counter() - start
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return taken


def _gemms(name: str, device: torch.device, dtype: torch.dtype, kernel: str | None) -> _Makers:
    sizes, n, k = shape = SHAPES[name]
    w = random_nvfp4(*shape.weights, device=device)
    a = torch.randn(sum(sizes), k, device=device).to(dtype)
    out = a.new_empty(len(a), n)
    offsets = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
    on_device = offsets.diff()

    def ours(rows: object = a, group_sizes: object = on_device, **options: object) -> Launch:
        call: Callable[..., torch.Tensor] = grouped_gemm
        return partial(call, rows, prepare(w, device, kernel=kernel), group_sizes, **options)

    def humming(**options: object) -> Launch:
        way = humming_peer.WAYS[0]
        gemm = humming_peer.gemm(humming_peer.prepare(w, dtype, way.padding), name, len(a), way)
        return partial(gemm, a, expert_layout=offsets, **options)

    yield "ours", ours
    yield "ours_out", partial(ours, out=out)
    yield "ours_list", partial(ours, group_sizes=list(sizes))
    yield "ours_fp4", partial(ours, random_nvfp4(len(a), k, device=device), out_dtype=dtype)
    if peers.humming_runs_on(device):
        yield "humming", humming
        yield "humming_out", partial(humming, outputs=out)


def _layer(name: str, device: torch.device, dtype: torch.dtype, kernel: str | None) -> _Makers:
    shape = LAYER_SHAPES[name]
    source = layers.random_weights(shape, device).as_layer()
    tokens = layers.random_tokens(shape, device, dtype)
    yield "ours", lambda: partial(moe, prepare(source, device, kernel=kernel), *tokens)
