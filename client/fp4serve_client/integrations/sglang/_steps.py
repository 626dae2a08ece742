"""Stops a step if one of its calls has failed.

A call in a CUDA graph cannot raise, and gives NaN instead. So each step is checked once its results
have reached the host, and before SGLang hands them on. The first rank makes the calls, and is also
the one that sends out the tokens, except in a pipeline or under data-parallel attention.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput
from sglang.srt.runtime_context import get_parallel

from fp4serve_client.integrations._experts import ExpertModel
from fp4serve_client.integrations.sglang._patch import wrap


class _Watch:
    def __init__(self, runner: ModelRunner, model: ExpertModel) -> None:
        parallel = get_parallel()
        self.runner = runner
        self.model = model
        self._is_cuda = runner.device == "cuda"
        self._is_pipelined = parallel.pp_size > 1
        self._is_attention_split = parallel.attn_tp_size < parallel.tp_size
        self._sample = torch.zeros((), device="cpu", pin_memory=self._is_cuda)

    def after_forward(self, output: Any) -> None:
        if self._is_attention_split:
            self._take_sample(output)
        if self._is_pipelined:  # No later stage can make a token until this one passes its part on.
            self.check(None)

    def check(self, copy_done: torch.cuda.Event | None) -> None:
        """Without overlapped scheduling there is no event, and the results are still on the GPU."""
        if copy_done is not None:
            copy_done.synchronize()
        elif self._is_cuda:
            torch.cuda.synchronize()
        self.model.check()
        if self._is_attention_split and self._sample.isnan():
            raise RuntimeError(
                "the step's results are NaN, as they are if another rank's call to the experts "
                f"{self.model} has failed"
            )

    def _take_sample(self, output: Any) -> None:
        """A failure puts NaN in every row of every later step, so one number is enough."""
        for name in ("next_token_logits", "embeddings"):
            values = getattr(output, name, None)
            if isinstance(values, torch.Tensor) and values.numel():
                self._sample.copy_(values[(0,) * values.ndim].float(), non_blocking=True)


_watches: list[_Watch] = []


def install() -> None:
    wrap(ModelRunner, "forward", _forward)
    wrap(Scheduler, "process_batch_result", _process_result)
    wrap(Scheduler, "run_event_loop", _run_loop)


def watch(runner: ModelRunner, model: ExpertModel) -> None:
    if not model.is_local:  # A local call raises by itself.
        _watches.append(_Watch(runner, model))


def _forward(
    forward: Callable[..., ModelRunnerOutput], runner: ModelRunner, *args: Any, **kwargs: Any
) -> ModelRunnerOutput:
    output = forward(runner, *args, **kwargs)
    for each in _watches:
        if each.runner is runner:
            each.after_forward(output.logits_output)
    return output


def _process_result(
    process: Callable[..., Any], scheduler: Scheduler, batch: Any, result: Any
) -> Any:
    if not batch.forward_mode.is_prebuilt():  # Another engine has computed such a batch.
        for each in _watches:
            each.check(result.copy_done)
    return process(scheduler, batch, result)


def _run_loop(run: Callable[[Scheduler], None], scheduler: Scheduler) -> None:
    try:
        run(scheduler)
    except Exception:
        # A sampler may trip over the NaN before the step is checked, and our error says why.
        for each in _watches:
            if not each.model.has_failed:
                each.model.check()
        raise
