"""Keeps torch.compile out of the code behind the ops.

After a graph break, Dynamo traces each callee separately, and would trace into the native calls.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

_P = ParamSpec("_P")
_R = TypeVar("_R")

# This returns None only if Dynamo cannot be tracing, which is certain until it has been imported.
tracer: Callable[[], object] = functools.partial(sys.modules.get, "torch._dynamo")


def use_exact_tracer() -> None:
    """Switch to torch's private, exact check, which keeps the GEMM fast path open in an engine."""
    global tracer
    with contextlib.suppress(AttributeError):
        tracer = torch._C._dynamo.eval_frame.get_eval_frame_callback


def disable_dynamo(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Apply `torch.compiler.disable` only when needed, since importing Dynamo takes seconds."""
    disabled: Callable[_P, _R] | None = None

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        nonlocal disabled
        if not is_dynamo_compiling() and tracer() is None:
            return function(*args, **kwargs)
        if disabled is None:
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    return call
