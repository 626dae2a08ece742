"""A vLLM engine on a GPU, in a process of its own, and what can be measured of it."""

import faulthandler
import itertools
import json
import multiprocessing
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from random_checkpoint import HEAD_DIM, KV_HEADS, VOCABULARY

PROMPT_TOKENS = 32  # A request that is timed as it decodes has this many.
SETTLING_STEPS = 8  # These are not timed, at each end of a run.

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # We can then make and time each step.
    # These libraries play no part in the comparison, and would compile kernels for minutes.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "4",
}

_engines: list[Any] = []  # A child process has its one engine here.
_request_ids = itertools.count()


class Engine(AbstractContextManager["Engine"]):
    """Importing vLLM takes a while, so it begins at once. The GPU is used only from `start` on."""

    def __init__(self, log: Path, address: str = "", **variables: str) -> None:
        self.log = log
        variables |= _ENVIRONMENT | {"FP4SERVE_ADDRESS": address}
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _set_up, (log, variables))
        self._pool.submit(int)

    def start(self, model: Path, cached_tokens: int, **options: Any) -> Future[None]:
        return self._pool.submit(_start, model, cached_tokens, options)

    def run(self, measure: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Call a function with vLLM's `LLM` and these arguments."""
        return self._pool.submit(_run, measure, *arguments)

    def __exit__(self, *exception: object) -> None:
        for process in (self._pool._processes or {}).values():  # A tidy shutdown takes seconds.
            process.kill()
        self._pool.shutdown(cancel_futures=True)


def _set_up(log: Path, variables: dict[str, str]) -> None:
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    # Humming compiles in a child process, where NVRTC has to find its own built-ins.
    libraries = Path(torch.__file__).parents[1] / "nvidia/cu13/lib"
    search_path = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(libraries)]))
    os.environ.update(variables, LD_LIBRARY_PATH=search_path, PYTHONUNBUFFERED="1")
    from vllm import LLM  # noqa: F401


def _start(model: Path, cached_tokens: int, options: dict[str, Any]) -> None:
    from vllm import LLM

    layers = json.loads((model / "config.json").read_text())["num_hidden_layers"]
    engine = LLM(
        str(model),
        skip_tokenizer_init=True,
        attention_backend="FLASH_ATTN",
        kernel_config={"enable_jit_warmup": False},  # It compiles samplers that are not used.
        enable_prefix_caching=False,
        # Engines share the GPU, so none may size its cache by the free memory.
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=cached_tokens * layers * 4 * KV_HEADS * HEAD_DIM,
        **options,
    )
    _engines.append(engine)


def _run(measure: Callable[..., Any], *arguments: Any) -> Any:
    return measure(_engines[0], *arguments)


def prompts(count: int, length: int, seed: int) -> list[dict[str, list[int]]]:
    draw = random.Random(seed).choices
    return [{"prompt_token_ids": draw(range(3, VOCABULARY), k=length)} for _ in range(count)]


def greedy(tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )


def decode(llm: Any, batch: int, steps: int, seed: int = 0) -> list[float]:
    """Return when each of a batch's steps ended, after the time at which the first began."""
    from vllm.sampling_params import RequestOutputKind

    engine, times = llm.llm_engine, []
    for prompt in prompts(batch, PROMPT_TOKENS, seed):
        sampling = greedy(steps + 2 * SETTLING_STEPS, output_kind=RequestOutputKind.FINAL_ONLY)
        engine.add_request(f"decode-{next(_request_ids)}", prompt, sampling)
    for _ in range(SETTLING_STEPS + steps):
        if engine.step():
            raise RuntimeError("a request ended among the timed steps")
        times.append(time.monotonic())
    while engine.has_unfinished_requests():
        engine.step()
    return times[SETTLING_STEPS - 1 :]


def prefill_seconds(llm: Any, tokens: int, seed: int) -> float:
    prompt, began = prompts(1, tokens, seed), time.monotonic()
    llm.generate(prompt, greedy(1), use_tqdm=False)
    return time.monotonic() - began


def prompt_logprobs(llm: Any, given: list[dict[str, list[int]]]) -> list[list[float]]:
    """Greedy tokens can part at a near tie, but these compare any two engines."""
    outputs = llm.generate(given, greedy(1, prompt_logprobs=0), use_tqdm=False)
    return [logprobs_of(it.prompt_token_ids[1:], it.prompt_logprobs[1:]) for it in outputs]


def logprobs_of(tokens: list[int], steps: list[Any]) -> list[float]:
    return [step[token].logprob for token, step in zip(tokens, steps, strict=True)]


def distance(one: list[list[float]], other: list[list[float]]) -> float:
    return float((torch.tensor(one) - torch.tensor(other)).abs().mean())


def describe_experts(llm: Any) -> tuple[str, int]:
    """Return what really runs the experts, and the bytes that vLLM holds for them."""

    def describe(model: torch.nn.Module) -> tuple[str, int]:
        layers = [it for it in model.modules() if type(it).__name__ == "RoutedExperts"]
        method = layers[0].quant_method
        runner = method.moe_kernel.fused_experts if method.moe_kernel else method
        held = sum(tensor.nbytes for layer in layers for tensor in layer.parameters())
        return type(runner).__name__, held

    return llm.apply_model(describe)[0]
