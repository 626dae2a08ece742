"""The layer benchmark: a whole MoE layer with 16-bit activations, beside its GEMMs and peers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4serve_kernels import MoELayer, NVFP4Tensor, PreparedLayer, grouped_gemm, moe, prepare
from fp4serve_kernels.runtime import check_roughly, random_nvfp4
from fp4serve_server.cli.bench import humming_peer, peers
from fp4serve_server.cli.bench.cold import Stock, rotation
from fp4serve_server.cli.bench.floor import matrix_bytes
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, LayerShape
from fp4serve_server.cli.bench.timing import Contender, Launch, Outcome, time_in_turns
from fp4serve_server.cli.bench.truth import layer_output

_CHECKED_TOKENS = 3
_REPLAYS = 15  # a layer and its GEMMs differ by as little as 1%
_Gemms = Sequence[Callable[[Tensor, Tensor], Tensor]]


class Weights(NamedTuple):
    gate_up: NVFP4Tensor
    down: NVFP4Tensor

    def as_layer(self) -> MoELayer:
        both = self.gate_up
        halves = zip(both.data.chunk(2, dim=1), both.scales.chunk(2, dim=1), strict=True)
        gate, up = (NVFP4Tensor(*half, both.global_scale) for half in halves)
        return MoELayer(gate=gate, up=up, down=self.down)


def random_weights(shape: LayerShape, device: torch.device) -> Weights:
    return Weights(*(random_nvfp4(*each, device=device) for each in shape.projections))


def random_tokens(
    shape: LayerShape, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `moe`, with uniform routing."""
    weights, ids = torch.rand(shape.tokens, shape.experts, device=device).topk(shape.top_k)
    x = torch.randn(shape.tokens, shape.hidden, device=device) / shape.hidden**0.5
    return x.to(dtype), ids.int(), weights / weights.sum(1, keepdim=True)


def measure(name: str, stock: Stock[Weights], dtype: torch.dtype, kernel: str | None) -> Outcome:
    """A name that ends in `_gemms` is that contender's two GEMMs alone."""
    contenders = dict(_Race(name, stock, dtype).contenders(kernel))
    outcome = time_in_turns(contenders, stock.source.down.device, _REPLAYS)
    if way := outcome.keep_fastest("humming", [way.name for way in humming_peer.WAYS]):
        outcome.keep_fastest("humming_gemms", [f"{way}_gemms"])
    return outcome


class _Routing(NamedTuple):
    """That of one call of the rotation."""

    copy: int
    ids: Tensor
    sizes: Tensor
    offsets: Tensor


class _Race:
    """What the contenders of one shape share."""

    def __init__(self, name: str, stock: Stock[Weights], dtype: torch.dtype) -> None:
        self._name, self._stock, self._dtype = name, stock, dtype
        self._shape = shape = LAYER_SHAPES[name]
        self._device = device = stock.source.down.device
        self._x, ids, self._weights = random_tokens(shape, device, dtype)
        self._rows = [
            torch.randn(ids.numel(), k, device=device, dtype=dtype) for *_, k in shape.projections
        ]

        sizes = ids.flatten().bincount(minlength=shape.experts).tolist()
        self._routings = []
        for place in rotation(sizes, 3 * matrix_bytes(shape.inner, shape.hidden), device):
            stand_ins = ids.new_tensor([place.experts.get(e, e) for e in range(shape.experts)])
            moved = ids.new_tensor(place.sizes(sizes))
            offsets = F.pad(moved.cumsum(0), (1, 0)).int()
            self._routings.append(_Routing(place.copy, stand_ins[ids], moved, offsets))

        source, last = stock.source.as_layer(), shape.tokens - 1
        self._checked = torch.linspace(0, last, _CHECKED_TOKENS).long().unique().tolist()
        self._expected = torch.stack(
            [layer_output(source, self._x[t], ids[t], self._weights[t]) for t in self._checked]
        )

    def contenders(self, kernel: str | None) -> Iterator[tuple[str, Contender]]:
        def ours(copy: int) -> PreparedLayer:
            return self._stock.copy(
                "ours", copy, lambda w: prepare(w.as_layer(), self._device, kernel=kernel)
            )

        yield "ours", Contender(lambda: self._rotate(self._our_layer, ours), self._check)
        yield "ours_gemms", Contender(lambda: self._rotate(self._our_gemms, ours), None)
        if not peers.layers_run_on(self._device):
            return
        torch.compiler.reset()  # the peers' stages are compiled for each shape
        if peers.humming_runs_on(self._device):
            for way in humming_peer.ways(*self._shape.projections):
                yield from self._peer(way.name, partial(self._humming, way))
        if peers.grouped_mm_runs_on(self._device, self._dtype):
            yield from self._peer("torch", self._grouped_mm, is_hungry=True)

    def _peer(
        self, who: str, gemms: Callable[[int], _Gemms], is_hungry: bool = False
    ) -> Iterator[tuple[str, Contender]]:
        yield who, Contender(lambda: self._rotate(self._peer_layer, gemms), self._check, is_hungry)
        alone = Contender(lambda: self._rotate(self._peer_gemms, gemms), None, is_hungry)
        yield f"{who}_gemms", alone

    def _rotate(self, call: Callable[..., Tensor], held: Callable[[int], object]) -> list[Launch]:
        return [partial(call, held(routing.copy), routing) for routing in self._routings]

    def _check(self, out: Tensor, who: str) -> None:
        check_roughly(out[self._checked], self._expected, who)

    def _our_layer(self, layer: PreparedLayer, routing: _Routing) -> Tensor:
        return moe(layer, self._x, routing.ids, self._weights)

    def _our_gemms(self, layer: PreparedLayer, routing: _Routing) -> Tensor:
        """With 16-bit results, as the peers'. The layer writes half as much, or twice."""
        grouped_gemm(self._rows[0], layer.gate_up, routing.sizes)
        return grouped_gemm(self._rows[1], layer.down, routing.sizes)

    def _peer_layer(self, gemms: _Gemms, routing: _Routing) -> Tensor:
        from fp4serve_server.cli.bench import peer_layers

        return peer_layers.layer(gemms, self._shape.experts, self._x, routing.ids, self._weights)

    def _peer_gemms(self, gemms: _Gemms, routing: _Routing) -> Tensor:
        gemms[0](self._rows[0], routing.offsets)
        return gemms[1](self._rows[1], routing.offsets)

    def _humming(self, way: humming_peer.Way, copy: int) -> _Gemms:
        make = partial(humming_peer.prepare, dtype=self._dtype, padding=way.padding)
        held = self._stock.copy(("humming", way.padding), copy, lambda w: [*map(make, w)])
        first, second = (humming_peer.gemm(w, self._name, len(self._rows[0]), way) for w in held)
        return (
            lambda a, offsets: first(a, expert_layout=offsets),
            lambda a, offsets: second(a, expert_layout=offsets),
        )

    def _grouped_mm(self, copy: int) -> _Gemms:
        make = partial(peers.dense_weights, dtype=self._dtype)
        first, second = self._stock.copy("dense", copy, lambda w: [*map(make, w)])
        return (
            lambda a, offsets: F.grouped_mm(a, first.mT, offs=offsets[1:]),
            lambda a, offsets: F.grouped_mm(a, second.mT, offs=offsets[1:]),
        )
