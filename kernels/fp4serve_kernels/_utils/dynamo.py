"""Keeping torch.compile out of the code behind the ops.

After a graph break it traces each callee by itself, and would go on into the native calls.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

# None unless a compiled function is running, which would trace whatever is called from here.
frame_tracer = get_eval_frame_callback

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def disable_dynamo(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, but only inside a compiled function.

    Elsewhere it would take seconds to import the compiler, and a microsecond of every call.
    """
    disabled: Callable[_Arguments, _Result] | None = None

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        nonlocal disabled
        if not is_dynamo_compiling() and frame_tracer() is None:
            return function(*args, **kwargs)
        if disabled is None:
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    return call
