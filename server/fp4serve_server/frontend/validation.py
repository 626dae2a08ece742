"""Checks what a payload holds, for every call. Nothing after this refuses a request.

A client on this host can rewrite its payload at any moment. Ids steer the kernels, so they are
copied before they are checked. By changing anything else, such a client spoils only its own rows.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch

from fp4serve_kernels import runtime
from fp4serve_kernels.runtime import NAN_SCALE, PADDING, WeightSet
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, codec
from fp4serve_proto.wire.memory import tensor_from_buffer
from fp4serve_server.engine.request import Buffer, Inputs, MoeOp, Op, TensorRef
from fp4serve_server.status import RequestError, field

InlineTensors = dict[str, tuple[pb.Tensor, TensorRef]]  # It has "matrices", and perhaps "bias".

# Up to these counts, plain Python is done before numpy would have begun.
_FEW_SCALES = 1 << 16
_FEW_IDS = 128


def validate_payload(
    ops: Sequence[Op], inline_weights: dict[int, InlineTensors], payload: Buffer, memory: memoryview
) -> Inputs:
    """Check the payload, which lies in `memory`, and return the engine's inputs."""
    inputs = Inputs(payload)
    for index, op in enumerate(ops):
        if op.format.scale_bytes:
            _check_scales(index, op, memory)
        if isinstance(op, MoeOp):
            inputs.topk_ids = _copy_ids(op, memory)
            inputs.topk_weights = _copy_router_weights(op, memory)
    if inline_weights:
        inputs.inline_weights = {
            index: _check_inline_weights(index, tensors, memory)
            for index, tensors in inline_weights.items()
        }
    return inputs


def check_span(name: str, offset: int, size: int, whole: str, whole_size: int) -> None:
    if offset < 0 or offset % TENSOR_ALIGNMENT or not 0 <= size <= whole_size - offset:
        raise RequestError(
            f"{name} is {offset}, for {size} bytes: it must be a multiple of {TENSOR_ALIGNMENT}, "
            f"and they must lie within {whole}, which has {whole_size}"
        )


def _check_scales(index: int, op: Op, memory: memoryview) -> None:
    scales = memory[op.scales_offset : op.scales_offset + op.rows * op.format.scale_bytes]
    if len(scales) <= _FEW_SCALES:
        has_sign_bit = not scales.tobytes().isascii()
    else:
        has_sign_bit = np.frombuffer(scales, np.uint8).max() > NAN_SCALE
    if has_sign_bit:
        with field("x" if isinstance(op, MoeOp) else f"problems[{index}].a"):
            shape = op.rows, op.format.scale_bytes
            tensor = tensor_from_buffer(scales, torch.float8_e4m3fn, shape)
            runtime.check_block_scales(tensor, "scales", allow_nan=True)


def _copy_ids(op: MoeOp, memory: memoryview) -> bytes:
    """Return a checked copy of the ids, as int32."""
    (dtype, shape), span = op.topk_ids
    data = memory[span].tobytes()
    code: Literal["q", "i"] = "q" if dtype is torch.int64 else "i"
    held = op.layer.experts
    few_ids = memoryview(data).cast(code)
    if len(few_ids) <= _FEW_IDS:
        are_held = op.weights.valid_ids.issuperset(few_ids)
    else:
        ids = np.frombuffer(data, code)
        if held.start:
            ids = np.where(ids == PADDING, held.start, ids)
        # argmin and argmax take a third of the time of min and max.
        are_held = (held.start or PADDING) <= ids[ids.argmin()] and ids[ids.argmax()] < held.stop
    if not are_held:
        with field():
            runtime.check_ids(torch.tensor(np.frombuffer(data, code)).view(*shape), held)
    return data if code == "i" else np.frombuffer(data, code).astype(np.int32).tobytes()


def _copy_router_weights(op: MoeOp, memory: memoryview) -> bytes:
    """Return a copy of the router weights, as float32."""
    (dtype, _), span = op.topk_weights
    if dtype is torch.float32:
        return memory[span].tobytes()
    if dtype is torch.float16:
        return np.frombuffer(memory[span], np.float16).astype(np.float32).tobytes()
    halves = np.frombuffer(memory[span], np.uint16)  # A bfloat16 is the upper half of a float32.
    return (halves.astype(np.uint32) << 16).tobytes()


def _check_inline_weights(index: int, tensors: InlineTensors, memory: memoryview) -> WeightSet:
    with field(f"problems[{index}].inline_weights"):
        decoded = []
        for name, (header, (_, span)) in tensors.items():
            with field(name):
                decoded.append(codec.read_tensor(header, memory[span]))
        return runtime.check_weights(*decoded)
