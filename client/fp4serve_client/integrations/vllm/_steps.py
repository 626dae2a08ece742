"""Lets a step wait for a server that restarts, and stops it if one of its calls has failed.

A call in a CUDA graph cannot raise, and gives NaN instead. So each step's output is checked once it
has reached the host, and before vLLM hands it on.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.sequence import IntermediateTensors
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from fp4serve_client.integrations import _settings
from fp4serve_client.integrations._experts import ExpertModel
from fp4serve_client.integrations.vllm._config import learns_of_failures_by_nan

_TIMEOUTS = "VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
# These have torch's defaults, which apply if vLLM is given none.
_COLLECTIVE_TIMEOUTS = {"distributed_timeout_seconds": 600, "cpu_distributed_timeout_seconds": 1800}

_watched: list[ExpertModel] = []


def watch(model: ExpertModel) -> None:
    _watched[:] = [model]


@functools.cache
def install() -> None:
    if _settings.address() == _settings.LOCAL:
        return
    wait = math.ceil(_settings.wait_seconds())
    for name in _TIMEOUTS:
        os.environ.setdefault(name, str(getattr(envs, name) + wait))
    init_device = WorkerWrapperBase.init_device

    def init_checked_runner(wrapper: WorkerWrapperBase) -> None:
        parallel = wrapper.vllm_config.parallel_config
        if learns_of_failures_by_nan(parallel):
            os.environ["VLLM_RAISE_ON_LOGIT_NANS"] = "1"
        for name, default in _COLLECTIVE_TIMEOUTS.items():  # The other ranks wait in a collective.
            setattr(parallel, name, getattr(parallel, name) or default + wait)
        init_device(wrapper)
        runner = wrapper.worker.model_runner
        for name in ("execute_model", "sample_tokens", "pool"):
            if hasattr(runner, name):  # Only the newer runner has the last.
                setattr(runner, name, _checked(getattr(runner, name)))

    WorkerWrapperBase.init_device = init_checked_runner


def _checked(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if isinstance(output, AsyncModelRunnerOutput):
            return _CheckedOutput(output)
        # The next pipeline stage is waiting for these, and would never hear of an exception.
        if not isinstance(output, IntermediateTensors):
            _check()
        return output

    return run


def _check() -> None:
    for model in _watched:
        model.check()


class _CheckedOutput(AsyncModelRunnerOutput):
    def __init__(self, output: AsyncModelRunnerOutput) -> None:
        self._output = output

    def get_output(self) -> Any:
        try:
            return self._output.get_output()
        finally:  # Our error names the cause of any NaN that vLLM has found.
            _check()

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()
