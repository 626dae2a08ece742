"""Times several engines that call one server's bound layers from CUDA graphs, under MPS."""

import multiprocessing
import re
import tempfile
import time
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
from bound import random_call, random_layer
from mps import mps

from fp4serve_client import Client
from fp4serve_server.cli.local import LocalServer

ENGINES, LAYERS, HIDDEN, TOKENS = 4, 8, 2048, 16
ATTENTION_OPS = 24  # These small kernels stand for the rest of a block.
SECONDS = 1.5


def engine(address: str, index: int, turns: Barrier, rates: "Queue[float]") -> None:
    """The first engine runs alone, and then all run together, each from a moment of its own."""
    with Client(address) as client:
        layers = [client.bind(str(layer), max_tokens=TOKENS) for layer in range(LAYERS)]
        calls = [random_call(HIDDEN, TOKENS) for _ in layers]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for experts, call in zip(layers, calls, strict=True):
                y = experts(*call)
                for _ in range(ATTENTION_OPS):
                    y.neg_()
        for takes_part in (index == 0, True):
            turns.wait()
            time.sleep(0.1 + index / 997)
            steps, began = 0, time.monotonic()
            while takes_part and time.monotonic() < began + SECONDS:
                graph.replay()
                torch.cuda.synchronize()
                steps += 1
            rates.put(steps * LAYERS / SECONDS)
        client.check()


def batches(server: LocalServer) -> list[float]:
    """Return the number of calls, and that of batches."""
    text, series = server.scrape(), r'batch_requests_{}{{operation="moe"}} (\S+)'
    return [float(re.findall(series.format(it), text)[0]) for it in ("sum", "count")]


def main() -> None:
    context = multiprocessing.get_context("spawn")
    turns, rates = context.Barrier(ENGINES + 1, timeout=60), context.Queue()
    with (
        tempfile.TemporaryDirectory() as folder,
        mps(Path(folder)),
        LocalServer("cuda", None, "--socket", f"{folder}/socket") as server,
        server.client() as client,
    ):
        layer = random_layer(HIDDEN, has_input_scales=False)
        for name in range(LAYERS):
            client.put_weights(str(name), layer)
        given = [(server.address, index, turns, rates) for index in range(ENGINES)]
        engines = [context.Process(target=engine, args=each) for each in given]
        for process in engines:
            process.start()
        print(torch.cuda.get_device_name(), "\nEngines | Calls a second | Calls in a batch")
        for count in (1, ENGINES):
            before = batches(server)
            turns.wait()
            rate = sum(rates.get(timeout=60) for _ in engines)
            calls, launches = (new - old for old, new in zip(before, batches(server), strict=True))
            print(f"{count} | {rate:,.0f} | {calls / launches:.2f}")
        for process in engines:
            process.join()


if __name__ == "__main__":
    main()
