"""Refuses the engine settings under which our experts would be bypassed, or be wrong."""

import inspect
from typing import Any

import vllm.config.parallel
from torch import nn
from vllm.config import ParallelConfig, VllmConfig

from fp4serve_client.integrations import _settings

# Only this backend can bring the tokens of data-parallel ranks to kernels that are not vLLM's.
_GATHERING = "allgather_reducescatter"


def install() -> None:
    """From 0.35 on, vLLM would choose another all-to-all backend by itself on a B200."""
    if _settings.address() == _settings.LOCAL:
        vllm.config.parallel._prefers_one_sided_all2all = lambda config: False


def learns_of_failures_by_nan(parallel: ParallelConfig) -> bool:
    """Say whether a rank that emits results depends on calls that another rank makes."""
    all_emit = parallel.distributed_executor_backend == "external_launcher"
    return bool(
        parallel.pipeline_parallel_size > 1
        or parallel.use_sequence_parallel_moe
        or (all_emit and parallel.tensor_parallel_size > 1)
    )


def check_engine(config: VllmConfig) -> None:
    parallel, kernels = config.parallel_config, config.kernel_config
    is_local = _settings.address() == _settings.LOCAL
    problems = {
        "EPLB renumbers the experts: leave out --enable-eplb": parallel.enable_eplb,
        "dual-batch overlap is unsupported: leave out --enable-dbo": parallel.use_ubatching,
        "prefill context parallelism is unsupported: leave out --prefill-context-parallel-size": (
            parallel.prefill_context_parallel_size > 1
        ),
        "LoRA needs the experts' weights: leave out --enable-lora": config.lora_config is not None,
        "sleep would discard what vLLM cannot reload: leave out --enable-sleep-mode": (
            config.model_config.enable_sleep_mode
        ),
        f"{kernels.moe_backend} would run the experts itself: leave out --moe-backend": (
            "mega" in kernels.moe_backend or "moe_ep" in kernels.moe_backend
        ),
        "a monokernel would run the experts itself: leave out --monokernel": (
            getattr(kernels, "monokernel", False)
            or config.additional_config.get("decode_backend") == "latency_specialized"
        ),
        "the experts cannot be updated: leave out --weight-transfer-config": (
            config.weight_transfer_config is not None
        ),
        "a pooling model would miss another rank's failed call: use only tensor parallelism": (
            not is_local
            and config.model_config.runner_type == "pooling"
            and learns_of_failures_by_nan(parallel)
        ),
        f"local experts need --all2all-backend {_GATHERING}": (
            is_local and parallel.data_parallel_size > 1 and parallel.all2all_backend != _GATHERING
        ),
    }
    for problem, wrong in problems.items():
        if wrong:
            raise ValueError(f"FP4SERVE_ADDRESS is set, and {problem}")


def check_model(model: nn.Module) -> None:
    """Before 0.36, vLLM's DeepSeek knows a split batch by its length, so one token goes wrong."""
    for block in model.modules():
        kinds: tuple[Any, ...] = type(block).__mro__
        for kind in kinds:
            if (
                kind.__name__ == "DeepseekV2DecoderLayer"
                and getattr(block, "use_sequence_parallel_moe", False)
                and "input_is_sequence_parallel" not in inspect.signature(kind.forward).parameters
            ):
                raise ValueError(
                    "FP4SERVE_ADDRESS is set, and this vLLM gives wrong results for this model "
                    "with data, tensor and expert parallelism: upgrade to 0.36, or drop one"
                )
