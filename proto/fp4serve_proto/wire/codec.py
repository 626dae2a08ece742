"""Converts tensors to messages and back. A bad message raises ValueError, naming its field."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.runtime import BLOCK, MAX_EXTENT, PACKED, TensorDesc, describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.memory import tensor_from_buffer

PROJECTIONS = ("gate", "up", "down")  # A layer's bytes are sent in this order.
LAYER_SETTINGS = ("activation", "limit", "alpha", "router_weight_on_input", "first_expert")
INPUT_SCALES = ("input_scale", "down_input_scale")

_MAX_DIMENSIONS = 3
_WIRE_DTYPES = {
    torch.float16: pb.DTYPE_FLOAT16,
    torch.bfloat16: pb.DTYPE_BFLOAT16,
    torch.float32: pb.DTYPE_FLOAT32,
    torch.int32: pb.DTYPE_INT32,
    torch.int64: pb.DTYPE_INT64,
}
_TORCH_DTYPES = {wire: dtype for dtype, wire in _WIRE_DTYPES.items()}


def wire_dtype(dtype: torch.dtype) -> pb.Dtype:
    if dtype not in _WIRE_DTYPES:
        raise TypeError(
            f"{dtype!r} cannot be sent: use float16, bfloat16 or float32, or for ids int32 or int64"
        )
    return _WIRE_DTYPES[dtype]


def torch_dtype(dtype: pb.Dtype) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        name = pb.Dtype.Name(dtype) if dtype in pb.Dtype.values() else dtype
        raise ValueError(f"dtype is {name}, not a float or integer dtype that is known")
    return _TORCH_DTYPES[dtype]


def write_header(tensor: Tensor | NVFP4Tensor, message: pb.Tensor) -> tuple[Tensor, ...]:
    """Fill in the dtype, shape and global scales. Return what `data` and `scales` are to hold."""
    if isinstance(tensor, NVFP4Tensor):
        *leading, half_k = tensor.data.shape
        scale = tensor.global_scale
        message.dtype = pb.DTYPE_NVFP4
        message.shape.extend((*leading, 2 * half_k))
        message.global_scales.extend(
            [scale] if isinstance(scale, float) else scale.flatten().tolist()
        )
        return tensor.data, tensor.scales
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor or an NVFP4Tensor, not {describe(tensor)}")
    message.dtype = wire_dtype(tensor.dtype)
    message.shape.extend(tensor.shape)
    return (tensor,)


def validate_header(header: pb.Tensor) -> tuple[TensorDesc, int, int]:
    """Check a tensor's dtype, shape and global scales.

    Return its description, and the lengths that its `data` and its `scales` must have.
    """
    if len(header.shape) > _MAX_DIMENSIONS:
        raise ValueError(f"shape has {len(header.shape)} dimensions, over {_MAX_DIMENSIONS}")
    shape = header.shape[:]
    if shape and not 0 <= min(shape) <= max(shape) <= MAX_EXTENT:
        raise ValueError(f"shape is {shape}: each extent must be from 0 to {MAX_EXTENT}")
    values = math.prod(shape)
    scale_count = len(header.global_scales)
    if header.dtype != pb.DTYPE_NVFP4:
        dtype = torch_dtype(header.dtype)
        if scale_count:
            raise ValueError(f"global_scales is set, but dtype is {pb.Dtype.Name(header.dtype)}")
        return TensorDesc(dtype, tuple(shape)), values * dtype.itemsize, 0

    if len(shape) < 2 or shape[-1] % BLOCK or shape[-1] == 0:
        raise ValueError(f"shape is {shape}, not [..., rows, K] with K a positive multiple of 16")
    matrices = math.prod(shape[:-2])
    if scale_count not in (1, matrices):
        raise ValueError(
            f"global_scales has {scale_count} values: it needs one, or one for each matrix "
            f"({matrices})"
        )
    return TensorDesc(PACKED, tuple(shape)), values // 2, values // BLOCK


def read_tensor(header: pb.Tensor, memory: memoryview) -> Tensor | NVFP4Tensor:
    """View `memory`, which holds exactly a tensor's data and then its scales, as that tensor."""
    _, *sizes = validate_header(header)
    data, scales = torch.split(tensor_from_buffer(memory, torch.uint8, [len(memory)]), sizes)
    if header.dtype != pb.DTYPE_NVFP4:
        return data.view(torch_dtype(header.dtype)).view(list(header.shape))
    *leading, k = header.shape
    given = list(header.global_scales)
    return NVFP4Tensor(
        data.view(*leading, k // 2),
        scales.view(*leading, k // BLOCK),
        given[0] if len(given) == 1 else torch.tensor(given, dtype=torch.float32, device="cpu"),
    )


def tensors(request: pb.GroupedGemmRequest | pb.MoeRequest) -> Iterator[pb.Tensor]:
    if isinstance(request, pb.MoeRequest):
        yield from (request.x, request.topk_ids, request.topk_weights)
        return
    for problem in request.problems:
        yield problem.a
        if problem.HasField("inline_weights"):
            yield problem.inline_weights.matrices
            if problem.inline_weights.HasField("bias"):
                yield problem.inline_weights.bias


def results(response: pb.GroupedGemmResponse | pb.MoeResponse) -> Sequence[pb.Result]:
    return [response.result] if isinstance(response, pb.MoeResponse) else response.results[:]
