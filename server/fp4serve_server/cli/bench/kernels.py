"""The GEMM benchmark: ours and the peers', in one process, each checked against float64."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor, PreparedWeights, grouped_gemm, prepare
from fp4serve_kernels.runtime import Reference, device_name, random_nvfp4
from fp4serve_server.cli.bench import humming_peer, peers, truth
from fp4serve_server.cli.bench.cold import Stock, rotation
from fp4serve_server.cli.bench.floor import floor_microseconds, matrix_bytes
from fp4serve_server.cli.bench.shapes import SHAPES, gemm_shape
from fp4serve_server.cli.bench.timing import Contender, Launch, Outcome, time_in_turns

_CUBLAS_WAYS = {"cublas_each": peers.cublas_each, "cublas_batched": peers.cublas_batched}


def measure(
    name: str, stock: Stock[NVFP4Tensor], dtype: torch.dtype, kernel: str | None
) -> Outcome:
    """For each contender that can run here, with the floor and any published record."""
    device = stock.source.device
    outcome = time_in_turns(dict(_Race(name, stock, dtype).contenders(kernel)), device)
    outcome.keep_fastest("humming", [way.name for way in humming_peer.WAYS])
    outcome.keep_fastest("cublas", list(_CUBLAS_WAYS))
    if record := peers.published_record(name, device):
        outcome.times["record"] = record
    if floor := floor_microseconds(gemm_shape(name), device_name(device)):
        outcome.times["floor"] = floor
    return outcome


class _Race:
    """What the contenders of one shape share."""

    def __init__(self, name: str, stock: Stock[NVFP4Tensor], dtype: torch.dtype) -> None:
        self._name, self._stock, self._dtype = name, stock, dtype
        self._device = device = stock.source.device
        self._shape = gemm_shape(name)
        sizes, n, k = self._shape
        self._a = torch.randn(sum(sizes), k, device=device).to(dtype)
        self._out = torch.empty(sum(sizes), n, dtype=dtype, device=device)
        self._places = rotation(sizes, matrix_bytes(n, k), device)

    def contenders(self, kernel: str | None) -> Iterator[tuple[str, Contender]]:
        """A model's shapes get only 16-bit activations and Humming, as their weights are large."""
        a, (sizes, _, k), is_named = self._a, self._shape, self._name in SHAPES
        yield "ours", Contender(partial(self._ours, a, kernel), self._check)
        if kernel is None and peers.is_hopper(self._device):
            yield "ours_invariant", Contender(partial(self._ours, a, kernel, True), self._check)
        if is_named:
            packed = random_nvfp4(sum(sizes), k, device=self._device)
            check = Reference(packed, self._stock.source, sizes).check
            yield "ours_fp4", Contender(partial(self._ours, packed, kernel), check)
            if peers.cutlass_runs_on(self._device):
                yield "cutlass", Contender(partial(self._ours, packed, "cutlass"), check)
        if peers.humming_runs_on(self._device):
            for way in humming_peer.ways(self._shape.weights):
                yield way.name, Contender(partial(self._humming, way), self._check_roughly)
        if is_named and self._device.type == "cuda":
            for who, multiply in _CUBLAS_WAYS.items():
                if multiply is peers.cublas_each or len(set(sizes)) == 1:
                    launches = partial(self._cublas, multiply)
                    yield who, Contender(launches, self._check_roughly, is_hungry=True)

    def _ours(
        self, a: Tensor | NVFP4Tensor, kernel: str | None, batch_invariant: bool = False
    ) -> list[Launch]:
        def make(w: NVFP4Tensor) -> PreparedWeights:
            return prepare(w, w.device, kernel=kernel, batch_invariant=batch_invariant)

        def launch(copy: int, sizes: list[int]) -> Launch:
            weights = self._stock.copy(("ours", kernel, batch_invariant), copy, make)
            return partial(grouped_gemm, a, weights, self._on_device(sizes), out=self._out)

        return self._rotate(launch)

    def _humming(self, way: humming_peer.Way) -> list[Launch]:
        def launch(copy: int, sizes: list[int]) -> Launch:
            make = partial(humming_peer.prepare, dtype=self._dtype, padding=way.padding)
            layer = self._stock.copy(("humming", way.padding), copy, make)
            gemm = humming_peer.gemm(layer, self._name, len(self._a), way)
            offsets = self._on_device([0, *accumulate(sizes)])
            return partial(gemm, self._a, expert_layout=offsets, outputs=self._out)

        return self._rotate(launch)

    def _cublas(self, multiply: Callable[..., Tensor]) -> list[Launch]:
        sizes, n, k = self._shape
        first = self._stock.copy("dense", 0, partial(peers.dense_weights, dtype=self._dtype))
        places = rotation(sizes, n * k * first.itemsize, self._device)
        copies = (
            self._stock.copy("dense", place.copy, lambda _: first.clone()) for place in places
        )
        return [partial(multiply, self._a, dense, sizes, self._out) for dense in copies]

    def _rotate(self, launch: Callable[[int, list[int]], Launch]) -> list[Launch]:
        return [launch(place.copy, place.sizes(self._shape.group_sizes)) for place in self._places]

    def _on_device(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    @cached_property
    def _reference(self) -> Reference:
        return truth.gemm_reference(self._a, self._stock.source, self._shape.group_sizes)

    def _check(self, out: Tensor, who: str) -> None:
        self._reference.check(out, who)

    def _check_roughly(self, out: Tensor, who: str) -> None:
        self._reference.check_roughly(out, who)
