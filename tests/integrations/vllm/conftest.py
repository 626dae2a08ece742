import contextlib
import itertools

import pytest

from tests.integrations.vllm.driver import Engine
from tests.support.server import free_address


@pytest.fixture
def launch(tmp_path):
    """Starts a process for an engine. Keywords are its variables."""
    numbers = itertools.count()
    defaults = {
        "TORCHDYNAMO_DISABLE": "1",  # Even an eager engine compiles its sampler.
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_MLA_DISABLE": "1",  # A CPU has no latent attention as small as our DeepSeek's.
    }
    with contextlib.ExitStack() as stack:

        def launch(address, **variables):
            variables = defaults | {"FP4SERVE_ADDRESS": address} | variables
            return stack.enter_context(Engine(tmp_path / f"{next(numbers)}.log", variables))

        yield launch


@pytest.fixture
def start(launch):
    """Returns an eager engine that is ready. Keywords are vLLM's."""

    def start(folder, address, variables=None, **options):
        engine = launch(address, **variables or {})
        engine.call("start", model=folder, enforce_eager=True, **options)
        return engine

    return start


@pytest.fixture
def start_data_parallel(launch):
    """Returns the two ranks of one engine. Each has a scheduler, and so a process, of its own."""

    def start(folder, address, **options):
        host, port = free_address().split(":")
        group = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_IP": host, "VLLM_DP_MASTER_PORT": port}
        ranks = [launch(address, VLLM_DP_RANK=it, VLLM_DP_RANK_LOCAL=it, **group) for it in "01"]
        for rank in ranks:
            rank.send("start", model=folder, enforce_eager=True, **options)
        for rank in ranks:
            rank.receive()
        return ranks

    return start
