"""Keeps torch.compile out of the code behind the ops.

After a graph break, Dynamo traces each callee separately, and would trace into the native calls.
"""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

_P = ParamSpec("_P")
_R = TypeVar("_R")

# `tracer()` returns None only if Dynamo cannot be tracing. The exact check is private to torch.
tracer: Callable[[], object]
try:
    from torch._C._dynamo.eval_frame import get_eval_frame_callback as tracer
except ImportError:
    tracer = functools.partial(sys.modules.get, "torch._dynamo")  # It cannot trace until imported.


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
