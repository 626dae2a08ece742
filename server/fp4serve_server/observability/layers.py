"""The metrics of each resident layer. Its name is their label, and they go when it does."""

import logging
import math
import operator
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fp4serve_kernels.runtime import PADDING

# It is a few int32 ids, or each expert's token count. A GPU's counts are a view of int32 values.
Routing = bytes | NDArray[np.int64] | memoryview

MAX_LAYERS = 256  # No more have metrics, so that no caller can make a scrape grow without bound.

_RECENT_TOKENS = 1024  # The imbalance forgets over this many tokens for each expert.
_PENDING_ID_BYTES = 4096  # Ids are counted in bulk: numpy would outlast a small call's kernels.
_PENDING_COUNTS = 32  # So are a GPU's counts, for this many batches.
_INPUTS = ("x", "down")
_EXPERT_TOKENS = "fp4serve_expert_tokens_total"
_LABEL_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"'})  # A name has no line breaks.

_Tokens = tuple[NDArray[np.int64], NDArray[np.float64]]

_log = logging.getLogger(__name__)


class _LayerCounts:
    def __init__(self, name: str, experts: range) -> None:
        self.experts = experts
        self._store(np.zeros(len(experts), np.int64), np.zeros(len(experts)))
        self.quantized = [0] * len(_INPUTS)
        self.clipped = [0] * len(_INPUTS)
        label = name.translate(_LABEL_ESCAPES).replace("%", "%%")
        self.template = "".join(
            f'{_EXPERT_TOKENS}{{layer="{label}",expert="{expert}"}} %d\n' for expert in experts
        )

    def add(self, routing: Routing) -> None:
        tokens, recent, ids, counts = self._counts
        if isinstance(routing, np.ndarray):
            if ids or counts:  # They came first, and must age first.
                tokens, recent = self.tokens()
            self._store(*_added(tokens, recent, routing))
            return
        (ids if isinstance(routing, bytes) else counts).extend(routing)
        if len(ids) >= _PENDING_ID_BYTES or len(counts) >= 4 * len(tokens) * _PENDING_COUNTS:
            self._store(*self.tokens())

    def tokens(self) -> _Tokens:
        """Return each expert's tokens and its recent ones. Any thread may ask."""
        tokens, recent, *pending = self._counts
        ids, counts = (np.frombuffer(bytes(each), np.int32) for each in pending)
        more = np.bincount(ids[ids != PADDING] - self.experts.start, minlength=len(tokens))
        return _added(tokens, recent, more + counts.reshape(-1, len(tokens)).sum(0))

    def _store(self, tokens: NDArray[np.int64], recent: NDArray[np.float64]) -> None:
        """The last two are pending ids and counts. It is replaced whole, and needs no lock."""
        self._counts = tokens, recent, bytearray(), bytearray()


def _added(
    ever: NDArray[np.int64], recent: NDArray[np.float64], more: NDArray[np.int64]
) -> _Tokens:
    return ever + more, recent * math.exp(-int(more.sum()) / len(ever) / _RECENT_TOKENS) + more


class LayerMetrics(Collector):
    """The event loop sets the layers and counts, and scrapes read on their own threads."""

    def __init__(self) -> None:
        self._layers: Mapping[str, _LayerCounts] = {}  # It is replaced whole, and needs no lock.

    def set_layers(self, layers: Mapping[str, range]) -> None:
        """A layer that is replaced by one with the same experts keeps its counts."""
        kept = {name: t for name, t in self._layers.items() if layers.get(name) == t.experts}
        new = [name for name in layers if name not in kept]
        room = MAX_LAYERS - len(kept)
        if len(new) > room:
            _log.warning("only %d of the %d layers have metrics", MAX_LAYERS, len(layers))
        self._layers = kept | {name: _LayerCounts(name, layers[name]) for name in new[:room]}

    def count(self, name: str, experts: range, routing: Routing) -> None:
        if counts := self._counts_of(name, experts):
            counts.add(routing)

    def count_blocks(
        self, name: str, experts: range, quantized: Sequence[int], clipped: Sequence[int]
    ) -> None:
        """Count the blocks of each input that were quantised, and those that were clipped."""
        if counts := self._counts_of(name, experts):
            counts.quantized[:] = map(operator.add, counts.quantized, quantized)
            counts.clipped[:] = map(operator.add, counts.clipped, clipped)

    def _counts_of(self, name: str, experts: range) -> _LayerCounts | None:
        counts = self._layers.get(name)
        return counts if counts and counts.experts == experts else None  # It may have gone.

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, help: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"fp4serve_{name}", help, labels=("layer", *labels))

        slots = counter("layer_slots", "Pairs of a token and an expert: k for each token.")
        quantized = counter("quantized_blocks", "Blocks of 16 activations made FP4.", "input")
        clipped = counter("clipped_blocks", "Blocks that exceeded the input scale.", "input")
        imbalance = GaugeMetricFamily(
            "fp4serve_expert_imbalance",
            "The busiest expert's recent tokens, over the mean.",
            labels=["layer"],
        )
        for name, counts in self._layers.items():
            ever, recent = counts.tokens()
            slots.add_metric([name], int(ever.sum()))
            imbalance.add_metric([name], float(recent.max() / recent.mean()) if ever.any() else 1)
            for index, stage in enumerate(_INPUTS):
                quantized.add_metric([name, stage], counts.quantized[index])
                clipped.add_metric([name, stage], counts.clipped[index])
        yield from (slots, imbalance, quantized, clipped)

    def expert_counts(self) -> Iterator[str]:
        """Yield the experts' token counts in Prometheus's text format, a layer at a time.

        prometheus_client would build and sort labels for each of 15,000 series, holding the GIL.
        """
        yield f"# HELP {_EXPERT_TOKENS} Tokens that an expert got.\n"
        yield f"# TYPE {_EXPERT_TOKENS} counter\n"
        for counts in self._layers.values():
            yield counts.template % tuple(counts.tokens()[0].tolist())
