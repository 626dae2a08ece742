"""Tensors to messages and back. A bad message raises ValueError, naming its field."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.checks import MAX_EXTENT
from fp4serve_kernels.formats import BLOCK
from fp4serve_kernels.tensor import describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb

PROJECTIONS = ("gate", "up", "down")  # in the order that a layer's bytes are sent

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


def write(tensor: Tensor | NVFP4Tensor, message: pb.Tensor) -> None:
    """Fills a message in place, because protobuf copies one that is assigned."""
    data, *scales = write_header(tensor, message)
    message.data = to_bytes(data)
    message.scales = b"".join(map(to_bytes, scales))


def write_floats(data: bytes, dtype: torch.dtype, shape: Sequence[int], message: pb.Tensor) -> None:
    message.dtype, message.shape[:], message.data = wire_dtype(dtype), shape, data


def write_header(tensor: Tensor | NVFP4Tensor, message: pb.Tensor) -> list[Tensor]:
    """Fills in all but `data` and `scales`, and returns their contents as flat bytes."""
    if isinstance(tensor, NVFP4Tensor):
        message.dtype = pb.DTYPE_NVFP4
        scale = tensor.global_scale
        message.global_scales[:] = (
            scale.flatten().tolist() if isinstance(scale, Tensor) else [scale]
        )
        parts = [tensor.data, tensor.scales]
    elif isinstance(tensor, Tensor):
        message.dtype = wire_dtype(tensor.dtype)
        parts = [tensor]
    else:
        raise TypeError(f"expected a tensor or an NVFP4Tensor, not {describe(tensor)}")
    message.shape[:] = tensor.shape
    return [flat_bytes(part) for part in parts]


def flat_bytes(tensor: Tensor) -> Tensor:
    # Of one element or none, even a "contiguous" tensor may have any stride.
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def to_bytes(tensor: Tensor) -> bytes:
    return flat_bytes(tensor).cpu().numpy().tobytes()


def read(message: pb.Tensor) -> Tensor | NVFP4Tensor:
    parts = []
    for field, size in zip(("data", "scales"), part_sizes(message), strict=True):
        given = getattr(message, field)
        if len(given) != size:
            raise ValueError(
                f"{field} has {len(given)} bytes, but {pb.Dtype.Name(message.dtype)} "
                f"of shape {list(message.shape)} needs {size}"
            )
        part = torch.empty(size, dtype=torch.uint8, device="cpu")
        part.numpy()[:] = np.frombuffer(given, np.uint8)
        parts.append(part)
    return assemble(message, parts)


def read_plain(message: pb.Tensor) -> Tensor:
    tensor = read(message)
    if isinstance(tensor, NVFP4Tensor):
        raise ValueError("dtype is DTYPE_NVFP4, where plain values are needed")
    return tensor


def part_sizes(header: pb.Tensor) -> tuple[int, int]:
    """Checks a message's other fields, and returns how long its `data` and `scales` must be."""
    if len(header.shape) > _MAX_DIMENSIONS:
        raise ValueError(f"shape has {len(header.shape)} dimensions, over {_MAX_DIMENSIONS}")
    shape = list(header.shape)
    if not all(0 <= extent <= MAX_EXTENT for extent in shape):
        raise ValueError(f"shape is {shape}: each extent must be from 0 to {MAX_EXTENT}")
    values, given = math.prod(shape), len(header.global_scales)
    if header.dtype != pb.DTYPE_NVFP4:
        size = values * torch_dtype(header.dtype).itemsize
        if given:
            raise ValueError(f"global_scales is set, but dtype is {pb.Dtype.Name(header.dtype)}")
        return size, 0

    if len(shape) < 2 or shape[-1] % BLOCK or shape[-1] == 0:
        raise ValueError(f"shape is {shape}, not [..., rows, K] with K a positive multiple of 16")
    if given not in (1, matrices := math.prod(shape[:-2])):
        raise ValueError(
            f"global_scales has {given} values: it needs one, or one for each matrix ({matrices})"
        )
    return values // 2, values // BLOCK


def assemble(header: pb.Tensor, parts: Sequence[Tensor]) -> Tensor | NVFP4Tensor:
    """A tensor over flat bytes, which have the header's `part_sizes`."""
    data, scales = parts
    if header.dtype != pb.DTYPE_NVFP4:
        return data.view(torch_dtype(header.dtype)).view(list(header.shape))
    *leading, k = header.shape
    given = list(header.global_scales)
    return NVFP4Tensor(
        data.view(*leading, k // 2),
        scales.view(*leading, k // BLOCK),
        given[0] if len(given) == 1 else torch.tensor(given, dtype=torch.float32, device="cpu"),
    )
