"""Taking a run's steps in another process, which is replaced if a kernel faults or hangs.

CUDA cannot recover from a fault within a process, so one would otherwise cost every later step.
"""

import faulthandler
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TYPE_CHECKING

from results import Record

from fp4serve_server.cli.bench.steps import Step

if TYPE_CHECKING:
    from fp4serve_server.cli.bench.runner import Runner

_HUNG_SECONDS = 90  # a step takes a few, unless it has to compile
_MOST_RESTARTS = 3  # by then, every step is likely to need one
_DIED = Record({}, {"every contender": "the process crashed or hung: see its traceback"})

Take = Callable[[Step], tuple[Record, bool]]  # and whether the process can take another
Open = Callable[[Sequence[Step]], str]  # gets ready for these, and returns the card's name


def take_all(steps: Sequence[Step], open_: Open, take: Take) -> Iterator[tuple[str, Step, Record]]:
    """Each with the card's name. Both functions run in the other process."""
    left = list(steps)
    for restarts in range(_MOST_RESTARTS + 1):
        if not left:
            return
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            # What the first process compiled is on disk.
            opening = pool.submit(open_, [] if restarts else left)
            if (error := opening.exception()) and restarts:
                print(f"cannot go on: {error}", file=sys.stderr)
                return
            card, is_usable = opening.result(), True
            while left and is_usable:
                step = left.pop(0)
                try:
                    record, is_usable = pool.submit(take, step).result()
                except BrokenExecutor:
                    record, is_usable = _DIED, False
                yield card, step, record


def open_gpu(steps: Sequence[Step]) -> str:
    from fp4serve_kernels import DeviceError
    from fp4serve_kernels.runtime import device_name
    from fp4serve_server.cli.bench import peers

    faulthandler.enable()
    runner = _runner()
    if not peers.humming_runs_on(runner.device):
        raise DeviceError("Humming cannot run: it needs a Hopper GPU and the `bench` extra")
    runner.compile_peers(steps)
    return device_name(runner.device)


def take_on_gpu(step: Step) -> tuple[Record, bool]:
    import torch

    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
    outcome = _runner().run(step)
    record = Record(outcome.times, outcome.failures)
    try:
        torch.cuda.synchronize()
        torch.rand(1, device=_runner().device)  # which a capture that failed halfway forbids
    except RuntimeError:
        return record, False
    finally:
        faulthandler.cancel_dump_traceback_later()
    return record, True


@functools.cache
def _runner() -> "Runner":
    from fp4serve_server.cli.bench.runner import Runner
    from fp4serve_server.cli.startup import open_device

    return Runner(open_device("cuda", None), None)


def start_up(empty_cache: str) -> Record:
    """Leaves the cache in use, so that later steps need not build the kernels again."""
    from fp4serve_kernels.runtime import build_library
    from fp4serve_server.cli.bench.timing import Outcome
    from fp4serve_server.cli.local import LocalServer

    os.environ["FP4SERVE_CACHE_DIR"] = empty_cache
    outcome = Outcome()
    with outcome.attempt("cold build"):
        began = time.perf_counter()
        build_library()  # without CUTLASS, which is an extra
        outcome.times["cold build"] = time.perf_counter() - began
    for name in ("first start", "warm start"):
        with outcome.attempt(name):
            began = time.perf_counter()
            with LocalServer("cuda"):
                outcome.times[name] = time.perf_counter() - began
    return Record(outcome.times, outcome.failures)
