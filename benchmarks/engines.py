"""Times whole vLLM engines on one GPU, with vLLM's own experts and with ours.

Engines start side by side, as many as fit, and are then timed one at a time.
"""

import argparse
import bisect
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import arguments
import engine_results
import random_checkpoint
import vllm_engine
from engine_results import BATCHES, GROUP_BATCH, GROUP_SIZE, PEERS
from mps import mps
from vllm_engine import Engine

from fp4serve_server.cli.local import LocalServer

LAYERS, GROUP_LAYERS = 48, 24  # Four stock engines of 48 layers would not fit an H100.
PREFILL_TOKENS = 4096
STEPS, GROUP_STEPS, REPEATS = 48, 400, 5
ADDRESS, GROUP_ADDRESS = "127.0.0.1:50161", "127.0.0.1:50162"

_PATIENCE_SECONDS = 600
_WARM_UPS = 6  # A server captures a graph, and then gives a standing order, as a shape recurs.
# This builds, self-tests and autotunes our kernels while nothing else is using the GPU.
_PREPARE = f"""
import torch
from fp4serve_kernels import MoELayer, prepare, quantize
up = quantize(torch.randn({random_checkpoint.EXPERTS}, {random_checkpoint.INTERMEDIATE},
                          {random_checkpoint.HIDDEN}, device="cuda"))
down = quantize(torch.randn(up.shape[0], up.shape[2], up.shape[1], device="cuda"))
prepare(MoELayer(gate=up, up=up, down=down))
print(torch.cuda.get_device_name())
"""


def say(text: str) -> None:
    print(time.strftime("%T"), text, file=sys.stderr, flush=True)


def options(batches: tuple[int, ...], max_tokens: int, experts: str) -> dict[str, Any]:
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": list(batches)}
    return {
        "compilation_config": {"mode": 0, **graphs},
        "moe_backend": experts if experts in PEERS else "auto",
        "max_model_len": max_tokens + 256,
        "max_num_batched_tokens": max_tokens,
        "max_num_seqs": max(batches),
    }


def cached_tokens(batch: int, steps: int) -> int:
    """The extra tokens cover the settling steps, and the rounding up to whole blocks."""
    return batch * (vllm_engine.PROMPT_TOKENS + steps + 32)


def serve(model: Path, address: str) -> LocalServer:
    flags = "--model", str(model), "--listen", address, "--socket", str(model / "socket")
    return LocalServer("cuda", None, *flags)


def start_alone(engine: Engine, model: Path, experts: str) -> Any:
    chosen = options(BATCHES, PREFILL_TOKENS, experts)
    return engine.start(model, cached_tokens(max(BATCHES), STEPS), **chosen)


def time_alone(engine: Engine) -> dict[str, Any]:
    def run(*call: Any) -> Any:
        return engine.run(*call).result(_PATIENCE_SECONDS)

    rates = {}
    for batch in BATCHES:
        run(vllm_engine.decode, batch, _WARM_UPS)
        runs = [run(vllm_engine.decode, batch, STEPS, seed) for seed in range(REPEATS)]
        rates[str(batch)] = statistics.median(batch * STEPS / (it[-1] - it[0]) for it in runs)
    seeds = range(_WARM_UPS + REPEATS)
    seconds = [run(vllm_engine.prefill_seconds, PREFILL_TOKENS, seed) for seed in seeds]
    rates["prefill"] = PREFILL_TOKENS / statistics.median(seconds[_WARM_UPS:])
    return {
        "rates": rates,
        "experts": run(vllm_engine.describe_experts)[0],
        "logprobs": run(vllm_engine.prompt_logprobs, vllm_engine.prompts(4, 128, 0)),
    }


def start_group(group: list[Engine], model: Path, experts: str) -> list[Any]:
    chosen = options((GROUP_BATCH,), GROUP_BATCH * vllm_engine.PROMPT_TOKENS, experts)
    return [it.start(model, cached_tokens(GROUP_BATCH, GROUP_STEPS), **chosen) for it in group]


def time_group(group: list[Engine]) -> dict[str, Any]:
    """Each engine has its own prompts. Only the steps made while all of them ran are counted."""
    rates = []
    for repeat, steps in enumerate([STEPS, *[GROUP_STEPS] * 3]):
        started = [
            engine.run(vllm_engine.decode, GROUP_BATCH, steps, repeat * GROUP_SIZE + index)
            for index, engine in enumerate(group)
        ]
        runs = wait_for(started)
        first, last = max(it[0] for it in runs), min(it[-1] for it in runs)
        made = sum(bisect.bisect(it, last) - bisect.bisect(it, first) for it in runs)
        rates.append(made * GROUP_BATCH / (last - first))
    described = wait_for([engine.run(vllm_engine.describe_experts) for engine in group])
    return {
        "rate": statistics.median(rates[1:]),
        "experts": described[0][0],
        "expert_bytes": sum(held for _, held in described),
    }


def wait_for(started: list[Any]) -> list[Any]:
    return [each.result(_PATIENCE_SECONDS) for each in started]


def compare(folder: Path, logs: Path) -> Iterator[tuple[str, Any]]:
    with contextlib.ExitStack() as stack:

        def spawn(name: str, address: str = "") -> Engine:
            return stack.enter_context(Engine(logs / f"{name}.log", address))

        first = {name: spawn(name) for name in PEERS} | {"served": spawn("served", ADDRESS)}
        with ThreadPoolExecutor() as pool:
            writing = pool.submit(random_checkpoint.write, folder / "model", LAYERS)
            device = subprocess.check_output([sys.executable, "-c", _PREPARE], text=True)
        yield "device", device.strip()
        yield "vllm", version("vllm")

        model = writing.result()
        started = [start_alone(engine, model, name) for name, engine in first.items()]
        local = spawn("local", "local")
        stock = [spawn(f"stock-{index}") for index in range(GROUP_SIZE)]
        served = [spawn(f"served-{index}", GROUP_ADDRESS) for index in range(GROUP_SIZE)]
        with serve(model, ADDRESS):
            small_model = random_checkpoint.write(folder / "small-model", GROUP_LAYERS)
            wait_for(started)
            results = {}
            for name, engine in first.items():
                with engine:
                    results[name] = time_alone(engine)
                yield name, results[name]

        peer = max(PEERS, key=lambda name: results[name]["rates"][str(GROUP_BATCH)])
        wait_for([start_alone(local, model, "local"), *start_group(stock, small_model, peer)])
        with local:
            yield "local", time_alone(local)
        started = start_group(served, small_model, "served")
        with serve(small_model, GROUP_ADDRESS) as server, server.client() as client:
            wait_for(started)
            yield "stock_group", time_group(stock)
            held = sum(layer.resident_bytes for layer in client.list_weights())
            yield "served_group", time_group(served) | {"expert_bytes": held}
            (logs / "metrics.txt").write_text(server.scrape())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="write the results here, as JSON")
    parser.add_argument("--saved", type=Path, help="read such results, and time nothing")
    parser.add_argument("--chart", type=Path, help="draw the results here")
    parser.add_argument("--logs", type=Path, help="keep the engines' logs in this folder")
    given = arguments.parse(parser)
    results = json.loads(given.saved.read_text()) if given.saved else {}
    if not given.saved:
        logs = given.logs or Path(tempfile.mkdtemp(prefix="engines-"))
        logs.mkdir(parents=True, exist_ok=True)
        say(f"the engines' logs are in {logs}")
        with tempfile.TemporaryDirectory() as folder, mps(Path(folder)):
            for name, result in compare(Path(folder), logs):
                say(f"{name} is done")
                results[name] = result
                if given.results:
                    given.results.write_text(json.dumps(results))
    print(*engine_results.tables(results), sep="\n")
    if given.chart:
        engine_results.draw(results, given.chart)
    sys.exit(any(figure.is_missed for figure in engine_results.figures(results)))


if __name__ == "__main__":
    main()
