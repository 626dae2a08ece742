"""Measures the speed targets on a Hopper GPU, and fails if one is missed. Run by `make bench`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from figures import Figure, judge

from fp4serve_kernels.native.build import build
from fp4serve_server.cli.bench.shapes import LAYER_SHAPES, LayerShape
from fp4serve_server.cli.local import LocalServer

HUMMING_RATIO = 1.4
COLD_BUILD_SECONDS = 60
WARM_START_SECONDS = 10
LAYER_MICROSECONDS, LAYER_MOVING_RATIO, BYTES_PER_MICROSECOND = 15, 1.3, 3e6


def fp4serve(*arguments: str) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "fp4serve_server", *arguments])


def start_up() -> Iterator[Figure]:
    began = time.perf_counter()
    build()  # without CUTLASS, which is an extra
    yield Figure("cold build, s", time.perf_counter() - began, COLD_BUILD_SECONDS)
    print(f"first start, which runs the kernels' trials: {seconds_to_serve():.1f} s")
    yield Figure("warm start, s", seconds_to_serve(), WARM_START_SECONDS)


def seconds_to_serve() -> float:
    began = time.perf_counter()
    with LocalServer("cuda"):
        return time.perf_counter() - began


def kernels() -> Iterator[Figure]:
    results = json.loads(fp4serve("bench", "--device", "cuda", "--only", "kernels", "--json"))
    print(f"{results['device']}, {results['dtype']}, µs")
    for shape, times in results["kernels"].items():
        print(f"{shape:8}", *(f"{who} {taken:7.1f} " for who, taken in times.items()))
        if "humming" not in times:
            sys.exit("Humming did not run: it needs a Hopper GPU and the `bench` extra")
        yield Figure(f"{shape} over Humming", times["ours"] / times["humming"], HUMMING_RATIO)
        if shape in ("G1", "G2") or shape.startswith(("D", "V")):
            yield Figure(f"{shape} over cuBLAS", times["ours"] / times["cublas"], 1)


def layers() -> Iterator[Figure]:
    results = json.loads(fp4serve("bench", "--device", "cuda", "--only", "layers", "--json"))
    for shape, times in results["layers"].items():
        print(f"{shape:14}", *(f"{who} {taken:8.1f} " for who, taken in times.items()))
        moving = stage_bytes(LAYER_SHAPES[shape]) / BYTES_PER_MICROSECOND
        allowed = round(LAYER_MICROSECONDS + LAYER_MOVING_RATIO * moving, 1)
        yield Figure(f"{shape} less GEMMs, µs", times["ours"] - times["ours_gemms"], allowed)


def stage_bytes(shape: LayerShape) -> int:
    """The least that gather, activation and combine can read and write."""
    rows = shape.tokens * shape.top_k
    gather = combine = 2 * (shape.tokens + rows) * shape.hidden
    activation = rows * shape.inner * (2 * 4 + 2)  # gate and up come as float32
    return gather + activation + combine


def main() -> None:
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["FP4SERVE_CACHE_DIR"] = empty_cache
        figures = [*start_up(), *kernels(), *layers()]
    judge(figures)


if __name__ == "__main__":
    main()
