"""Runs engines as a user would, with torch.compile on."""

import contextlib
import json
import urllib.request
from pathlib import Path

import pytest

from tests.integrations.models import DATA, PROMPT, tiny_granite
from tests.integrations.vllm.drafts import QWEN, deepseek, qwen
from tests.integrations.vllm.driver import MARKS, ON_A_CPU, PYTHON, TOKENS
from tests.support.fleet import calls_to, servers
from tests.support.manual import Terminal, example
from tests.support.server import free_address, get, wait_until

pytest.importorskip("transformers")
pytestmark = MARKS

NO_WARMUP = {"enable_jit_warmup": False}  # It runs a kernel that Triton cannot interpret.
# Left unset, they would grow for a served engine, and that alone would change the cache's key.
TIMEOUTS = {"VLLM_ENGINE_READY_TIMEOUT_S": "600", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "600"}
COMPILED, CACHED = "saved AOT compiled function", "Directly load AOT compilation"


@pytest.fixture
def run(launch, check, tmp_path):
    """Checks an engine's result, and returns how it got its code. All engines share a cache."""

    def run(draft, address, **options):
        with launch(address, TORCHDYNAMO_DISABLE="0", **TIMEOUTS) as engine:
            engine.call("start", model=tmp_path / "model", kernel_config=NO_WARMUP, **options)
            check(engine.generate(), draft)
            (source,) = (each for each in (COMPILED, CACHED) if each in engine.log())
            return source

    return run


def test_served_and_local_engines_each_get_their_own_code(run, device, tmp_path):
    draft = deepseek()
    with servers(device, draft.save(tmp_path / "model"), [], []) as (first, second):
        assert run(draft, first.address) == COMPILED
        assert run(draft, "local") == COMPILED
        assert run(draft, second.address) == CACHED
        assert run(draft, "local") == CACHED
        assert calls_to(second) >= TOKENS


def test_a_served_engine_does_not_get_a_stock_ones_code(run, device, tmp_path):
    """On a CPU, stock vLLM can run only 16-bit experts."""
    draft = tiny_granite()
    with servers(device, draft.save(tmp_path / "model"), ["--quantize"]) as (server,):
        assert run(draft, "") == COMPILED
        assert run(draft, server.address) == COMPILED
        assert calls_to(server) >= TOKENS


@pytest.mark.parametrize("is_local", [False, True], ids=["served", "local"])
def test_tensor_parallel_ranks_compile(is_local, run, serve, address, tmp_path):
    draft = qwen()
    serve(draft.save(tmp_path / "model"))
    assert run(draft, "local" if is_local else address, tensor_parallel_size=2) == COMPILED


def test_the_pages_command_answers_a_request(serve, address, device, tmp_path):
    serve(DATA / QWEN)
    terminal = Terminal(tmp_path, device, Path(PYTHON).parent)
    terminal.swaps |= {"127.0.0.1:50051": address, "/models/Qwen3-30B-A3B-NVFP4": DATA / QWEN}
    terminal.variables |= ON_A_CPU | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    host, port = free_address().split(":")
    small = f"--skip-tokenizer-init --max-model-len 64 --kv-cache-memory-bytes {32 << 20}"
    small += f" --kernel-config '{json.dumps(NO_WARMUP)}'"
    command = example("docs/integrations.md", "vllm serve").strip()
    with terminal.running(f"{command} {small} --host {host} --port {port} >&2") as engine:

        def is_up():
            assert engine.poll() is None
            with contextlib.suppress(OSError):
                return get(f"http://{host}:{port}/health")[0] == 200

        wait_until(is_up, 400)
        asked = {"prompt": PROMPT[0].tolist(), "max_tokens": 4, "ignore_eos": True}
        headers = {"Content-Type": "application/json"}
        url = f"http://{host}:{port}/v1/completions"
        status, body = get(urllib.request.Request(url, json.dumps(asked).encode(), headers))
    assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 4)
