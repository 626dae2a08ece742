"""Turns a failed call, or a backward pass, into an error. Ops keep both in compiled code."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fp4serve_client.integrations._experts import ExpertModel
from fp4serve_kernels.runtime import register_op

_models = weakref.WeakValueDictionary[int, ExpertModel]()


def key_of(model: ExpertModel) -> int:
    """An op takes no objects, so this number stands for the model."""
    _models[id(model)] = model
    return id(model)


def checked(out: Tensor, key: int) -> Tensor:
    """Wait for `out`, and raise if any of the model's calls has failed."""
    result: Tensor = torch.ops.fp4serve.check_calls(out, key)
    return result


def without_gradient(out: Tensor, *inputs: Tensor) -> Tensor:
    """Fail a backward pass, which would otherwise go round the experts to a wrong gradient."""
    anchor = sum(each.sum(dtype=torch.float32) for each in inputs)
    result: Tensor = _WithoutGradient.apply(out, anchor)  # type: ignore[no-untyped-call]
    return result


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: Tensor, anchor: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, torch.ops.fp4serve.refuse_gradient(gradient)


def _check_calls(out: Tensor, key: int) -> Tensor:
    if not (out.is_cuda and torch.cuda.is_current_stream_capturing()):
        if out.is_cuda:
            torch.cuda.current_stream(out.device).synchronize()
        _models[key].check()
    return out.clone()


def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise RuntimeError("the routed experts run on fp4serve, which computes no gradients")


# The tag keeps the check out of the CUDA graphs that Inductor records, whose replays would skip it.
register_op("check_calls", _check_calls, lambda out, key: out.clone(), torch.Tag.cudagraph_unsafe)
register_op("refuse_gradient", _refuse_gradient, lambda it: it.new_empty((), dtype=torch.float32))
