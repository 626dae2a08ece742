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

MAX_LAYERS = 256  # that have metrics, so that no caller can make a scrape grow without bound

_RECENT_TOKENS = 1024  # for each expert: the imbalance forgets over this many
_WAITING_BYTES = 4096  # of ids: counting each small call's would outlast its kernels
_INPUTS = ("x", "down")
_EXPERT_TOKENS = "fp4serve_expert_tokens_total"
_LABEL_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"'})  # a name has no line breaks

_log = logging.getLogger(__name__)


class _Tally:
    def __init__(self, name: str, experts: range) -> None:
        self.experts = experts
        # Each expert's tokens, its recent ones, and ids that are in neither yet. Replaced whole.
        self._counts = np.zeros(len(experts), np.int64), np.zeros(len(experts)), bytearray()
        self.quantised, self.clipped = [0] * len(_INPUTS), [0] * len(_INPUTS)
        label = name.translate(_LABEL_ESCAPES).replace("%", "%%")
        self.template = "".join(
            f'{_EXPERT_TOKENS}{{layer="{label}",expert="{expert}"}} %d\n' for expert in experts
        )

    def add(self, id_bytes: bytes) -> None:
        waiting = self._counts[-1]
        waiting += id_bytes
        if len(waiting) >= _WAITING_BYTES:
            self._counts = *self.tokens(), bytearray()

    def tokens(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Each expert's, and its recent ones. It changes nothing, so any thread may ask."""
        tokens, recent, waiting = self._counts
        ids = np.frombuffer(bytes(waiting), np.int32)
        ids = ids[ids != PADDING]
        more = np.bincount(ids - self.experts.start, minlength=len(tokens))
        return tokens + more, recent * math.exp(-len(ids) / len(tokens) / _RECENT_TOKENS) + more


class LayerMetrics(Collector):
    """The event loop calls `follow`, the worker `count`, and scrapes the rest."""

    def __init__(self) -> None:
        self._tallies: Mapping[str, _Tally] = {}  # replaced whole, so that it needs no lock

    def follow(self, layers: Mapping[str, range]) -> None:
        """A layer that is replaced by one with the same experts keeps its counts."""
        kept = {name: t for name, t in self._tallies.items() if layers.get(name) == t.experts}
        waiting = [name for name in layers if name not in kept]
        room = MAX_LAYERS - len(kept)
        if len(waiting) > room:
            _log.warning("only %d of the %d layers have metrics", MAX_LAYERS, len(layers))
        self._tallies = kept | {name: _Tally(name, layers[name]) for name in waiting[:room]}

    def count(self, name: str, experts: range, id_bytes: bytes, quantised: Sequence[int]) -> None:
        """The ids are int32."""
        if tally := self._tally(name, experts):
            tally.add(id_bytes)
            tally.quantised[:] = map(operator.add, tally.quantised, quantised)

    def count_clipped(self, name: str, experts: range, clipped: Sequence[int]) -> None:
        if tally := self._tally(name, experts):
            tally.clipped[:] = map(operator.add, tally.clipped, clipped)

    def _tally(self, name: str, experts: range) -> _Tally | None:
        tally = self._tallies.get(name)
        return tally if tally and tally.experts == experts else None  # it may have gone by now

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"fp4serve_{name}", meaning, labels=("layer", *labels))

        slots = counter("layer_slots", "Pairs of a token and an expert: k for each token.")
        quantised = counter("quantized_blocks", "Blocks of 16 activations made FP4.", "input")
        clipped = counter("clipped_blocks", "Those that were beyond the input scale.", "input")
        imbalance = GaugeMetricFamily(
            "fp4serve_expert_imbalance",
            "The busiest expert's recent tokens, over the mean.",
            labels=["layer"],
        )
        for name, tally in self._tallies.items():
            ever, recent = tally.tokens()
            slots.add_metric([name], int(ever.sum()))
            imbalance.add_metric([name], float(recent.max() / recent.mean()) if ever.any() else 1)
            for index, stage in enumerate(_INPUTS):
                quantised.add_metric([name, stage], tally.quantised[index])
                clipped.add_metric([name, stage], tally.clipped[index])
        yield from (slots, imbalance, quantised, clipped)

    def expert_counts(self) -> Iterator[str]:
        """In Prometheus's text format, a layer at a time.

        prometheus_client would build and sort labels for each of 15,000 series, holding the GIL.
        """
        yield f"# HELP {_EXPERT_TOKENS} Tokens that an expert got.\n"
        yield f"# TYPE {_EXPERT_TOKENS} counter\n"
        for tally in self._tallies.values():
            yield tally.template % tuple(tally.tokens()[0].tolist())
