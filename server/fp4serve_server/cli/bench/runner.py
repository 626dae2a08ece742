"""Taking steps on a device, with weights kept from one to the next."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from fp4serve_kernels.runtime import random_nvfp4
from fp4serve_server.cli.bench import host, humming_peer, kernels, layers, peers
from fp4serve_server.cli.bench.cold import Stock
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, gemm_shape
from fp4serve_server.cli.bench.steps import Step
from fp4serve_server.cli.bench.timing import Outcome, explain


class Runner:
    def __init__(self, device: torch.device, kernel: str | None) -> None:
        self.device, self._kernel = device, kernel
        self._stocks: dict[object, Stock[Any]] = {}  # one at most

    def compile_peers(self, steps: Sequence[Step]) -> None:
        """On every core. What is left out, or fails, is compiled at first use."""
        staged: dict[str, list[torch.dtype]] = {}
        if peers.layers_run_on(self.device):
            for step in (step for step in steps if step.part == "layers"):
                staged.setdefault(step.shape, []).append(getattr(torch, step.dtype))
        cores, spawn = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(cores, spawn) as pool:
            if len(staged) > 1:  # or starting a process would gain nothing
                for shape, dtypes in staged.items():
                    pool.submit(_compile_stages, shape, dtypes, str(self.device))
            if peers.humming_runs_on(self.device):
                humming_peer.compile_ahead(_humming_needs(steps), self.device)

    def run(self, step: Step) -> Outcome:
        torch.manual_seed(0)
        device, kernel, dtype = self.device, self._kernel, getattr(torch, step.dtype)
        try:
            if step.part == "host":
                return host.measure(step.shape, device, dtype, kernel)
            if step.part == "layers":
                shape = LAYER_SHAPES[step.shape]
                stock = self._stock(step, lambda: layers.random_weights(shape, device))
                return layers.measure(step.shape, stock, dtype, kernel)
            stock = self._stock(step, lambda: random_nvfp4(*step.weights[0], device=device))
            return kernels.measure(step.shape, stock, dtype, kernel)
        except Exception as error:
            return Outcome(failures={"every contender": explain(error)})

    def _stock(self, step: Step, make: Callable[[], object]) -> Stock[Any]:
        if (key := (step.dtype, step.weights)) not in self._stocks:
            self._stocks.clear()
            self._stocks[key] = Stock(make())
        return self._stocks[key]


def _compile_stages(shape: str, dtypes: Sequence[torch.dtype], device: str) -> None:
    from fp4serve_server.cli.bench import peer_layers

    peer_layers.compile_into_cache(LAYER_SHAPES[shape], dtypes, device)


def _humming_needs(steps: Sequence[Step]) -> Iterator[humming_peer.Need]:
    for step in steps:
        if layer := LAYER_SHAPES.get(step.shape):
            if step.part == "host":
                continue
            rows = layer.tokens * layer.top_k
        else:
            rows = sum(gemm_shape(step.shape).group_sizes)
        for weights in step.weights:
            yield humming_peer.Need(step.shape, rows, weights, getattr(torch, step.dtype))
