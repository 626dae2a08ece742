"""Checking what a payload holds, for every call. Nothing after this refuses a request.

A client on this host can rewrite its payload at any moment. Ids steer the kernels, so they are
copied before they are checked. With anything else, such a client spoils only its own rows.
"""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fp4serve_kernels.runtime import (
    NAN_SCALE,
    PADDING,
    WeightSet,
    check_block_scales,
    check_ids,
    check_weights,
)
from fp4serve_proto.wire import codec
from fp4serve_proto.wire.memory import tensor_from_buffer
from fp4serve_server.calls.tasks import Form, GemmTask, LayerTask, Task
from fp4serve_server.errors import field

# Up to these, plain Python is done before numpy would have begun.
_FEW_SCALES, _FEW_IDS = 1 << 16, 128


class Routing(NamedTuple):
    ids: bytes  # int32 [T, k]
    weights: bytes  # float32 [T, k]


def check_values(form: Form, payload: memoryview) -> list[Any]:
    """For each task its `Routing`, its inline `WeightSet`, or None."""
    found: list[Routing | WeightSet | None] = []
    for task in form.tasks:
        if task.scale_width:
            _check_scales(task, payload[task.scales : task.scales + task.rows * task.scale_width])
        if isinstance(task, LayerTask):
            found.append(Routing(_ids(task, payload), _weights(task, payload)))
        else:
            found.append(
                _inline(task, payload) if isinstance(task, GemmTask) and task.inline else None
            )
    return found


def _check_scales(task: Task, scales: memoryview) -> None:
    if len(scales) <= _FEW_SCALES:
        has_sign = not scales.tobytes().isascii()
    else:
        has_sign = np.frombuffer(scales, np.uint8).max() > NAN_SCALE
    if has_sign:
        with field(task.path):
            tensor = tensor_from_buffer(scales, torch.float8_e4m3fn, (task.rows, task.scale_width))
            check_block_scales(tensor, "scales", allow_nan=True)


def _ids(task: LayerTask, payload: memoryview) -> bytes:
    _, (dtype, shape), span = task.ids
    data, held = payload[span].tobytes(), task.layer.experts
    code: Literal["q", "i"] = "q" if dtype is torch.int64 else "i"
    if len(ids := memoryview(data).cast(code)) <= _FEW_IDS:
        is_good = _good_ids(held).issuperset(ids)
    else:
        is_good = _are_held(np.frombuffer(data, code), held)
    if not is_good:
        with field():
            check_ids(torch.tensor(np.frombuffer(data, code)).view(*shape), held)
    return data if code == "i" else np.frombuffer(data, code).astype(np.int32).tobytes()


def _are_held(ids: NDArray[Any], held: range) -> bool:
    """By argmin and argmax, which take a third of the time of min and max."""
    if held.start:
        ids = np.where(ids == PADDING, held.start, ids)
    return bool((held.start or PADDING) <= ids[ids.argmin()] and ids[ids.argmax()] < held.stop)


@functools.lru_cache(maxsize=64)
def _good_ids(held: range) -> frozenset[int]:
    return frozenset((PADDING, *held))


def _weights(task: LayerTask, payload: memoryview) -> bytes:
    _, (dtype, _), span = task.weights
    if dtype is torch.float32:
        return payload[span].tobytes()
    if dtype is torch.float16:
        return np.frombuffer(payload[span], np.float16).astype(np.float32).tobytes()
    halves = np.frombuffer(payload[span], np.uint16)  # a bfloat16 is the upper half of a float32
    return (halves.astype(np.uint32) << 16).tobytes()


def _inline(task: GemmTask, payload: memoryview) -> WeightSet:
    with field(f"problems[{task.index}].inline_weights"):
        tensors = []
        for name, (header, _, span) in task.inline.items():
            with field(name):
                tensors.append(codec.read_tensor(header, payload[span]))
        return check_weights(*tensors)
