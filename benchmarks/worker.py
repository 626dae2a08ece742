"""Steps run in a worker process, which is replaced if a kernel faults or hangs.

A process cannot recover from a CUDA fault, so without this one fault would cost every later step.
"""

import faulthandler
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import humming_baseline
import torch
from baselines import BaselineRunner

from fp4serve_kernels import DeviceError
from fp4serve_kernels.runtime import device_name
from fp4serve_server.cli.bench.config import Step
from fp4serve_server.cli.bench.timing import Measurement
from fp4serve_server.cli.startup import open_device

_HUNG_SECONDS = 90  # A step takes a few seconds, unless it has to compile.
_MAX_RESTARTS = 3  # After this many, every step is likely to need one.
_CRASHED = Measurement({}, {"every candidate": "the process crashed or hung: see its traceback"})


def open_gpu(steps: Sequence[Step]) -> str:
    """Get ready for these steps, and return the GPU's name."""
    faulthandler.enable()
    runner = _runner()
    if not humming_baseline.runs_on(runner.device):
        raise DeviceError("Humming cannot run: it needs a Hopper GPU and the `bench` extra")
    runner.precompile(steps)
    return device_name(runner.device)


def run_on_gpu(step: Step) -> tuple[Measurement, bool]:
    """Return the step's measurement, and whether this process can run another step."""
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
    measurement = _runner().run(step)
    try:
        torch.cuda.synchronize()
        torch.rand(1, device=_runner().device)  # This raises after a capture that failed halfway.
    except RuntimeError:
        return measurement, False
    finally:
        faulthandler.cancel_dump_traceback_later()
    return measurement, True


def run_steps(
    steps: Sequence[Step],
    open_: Callable[[Sequence[Step]], str] = open_gpu,
    run: Callable[[Step], tuple[Measurement, bool]] = run_on_gpu,
) -> Iterator[tuple[str, Step, Measurement]]:
    """Yield each step with the GPU's name and its measurement."""
    left = list(steps)
    for restarts in range(_MAX_RESTARTS + 1):
        if not left:
            return
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            # A later process finds on disk what the first one compiled.
            opening = pool.submit(open_, [] if restarts else left)
            if restarts and opening.exception():
                print(f"cannot go on: {opening.exception()}", file=sys.stderr)
                return
            gpu = opening.result()
            is_usable = True
            while left and is_usable:
                step = left.pop(0)
                try:
                    measurement, is_usable = pool.submit(run, step).result()
                except BrokenExecutor:
                    measurement, is_usable = _CRASHED, False
                yield gpu, step, measurement


@functools.cache
def _runner() -> BaselineRunner:
    return BaselineRunner(open_device("cuda", None), None)
