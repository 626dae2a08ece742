"""Tensors to messages and back. A bad message raises ValueError, naming its field."""

import ctypes
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels._machine.memory import dense_copy, is_dense
from fp4serve_kernels._nvfp4.checks import MAX_EXTENT, describe
from fp4serve_kernels._nvfp4.formats import BLOCK
from fp4serve_kernels._operands.arguments import PACKED, TensorForm
from fp4serve_proto.v1 import fp4serve_pb2 as pb

PROJECTIONS = ("gate", "up", "down")  # in the order that a layer's bytes are sent

_MAX_DIMENSIONS = 3
_PARTS = ("data", "scales")
_WIRE_DTYPES = {
    torch.float16: pb.DTYPE_FLOAT16,
    torch.bfloat16: pb.DTYPE_BFLOAT16,
    torch.float32: pb.DTYPE_FLOAT32,
    torch.int32: pb.DTYPE_INT32,
    torch.int64: pb.DTYPE_INT64,
}
_TORCH_DTYPES = {wire: dtype for dtype, wire in _WIRE_DTYPES.items()}


class _Window(ctypes.c_ubyte * (1 << 46)):  # type: ignore[misc]
    """Memory from some address on, which keeps the tensor that is there alive."""


_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(1)).cast("B")  # all but address 0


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
    """Fills in the dtype, shape and global scales. Returns what `data` and `scales` are to hold."""
    if isinstance(tensor, NVFP4Tensor):
        *leading, half_k = tensor.data.shape
        message.dtype, scale = pb.DTYPE_NVFP4, tensor.global_scale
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


def flat_bytes(tensor: Tensor) -> Tensor:
    # Of one element or none, even a "contiguous" tensor may have any stride.
    dense = tensor.detach().resolve_neg().contiguous()
    return dense.as_strided([tensor.numel()], [1]).view(torch.uint8)


def host_bytes(tensor: Tensor) -> memoryview:
    """Not a copy, if the tensor is dense in host memory."""
    if not (tensor.is_cpu and is_dense(tensor)):
        tensor = dense_copy(tensor, "cpu")
    window = _Window.from_address(tensor.data_ptr())  # by way of numpy it takes five torch calls
    window.owner = tensor
    return memoryview(window).cast("B")[: tensor.nbytes] if tensor.nbytes else memoryview(b"")


def borrowed_bytes(tensor: Tensor) -> memoryview:
    """As `host_bytes` and quicker, but only for as long as the caller keeps the tensor."""
    if tensor.is_cpu and is_dense(tensor):
        return memory_at(tensor.data_ptr(), tensor.nbytes)
    return host_bytes(tensor)


def memory_at(address: int, size: int) -> memoryview:
    """Nothing checks that it is there, or keeps it there."""
    return _MEMORY[address - 1 : address - 1 + size]


def results(answer: pb.GroupedGemmResponse | pb.MoeResponse) -> Sequence[pb.Result]:
    return [answer.result] if isinstance(answer, pb.MoeResponse) else answer.results[:]


def attached(message: pb.Tensor, data_bytes: int, scale_bytes: int) -> tuple[bytes, bytes]:
    """A message's `data` and `scales`, which must have these lengths."""
    parts = message.data, message.scales
    for field, given, size in zip(_PARTS, parts, (data_bytes, scale_bytes), strict=True):
        if len(given) != size:
            raise ValueError(
                f"{field} has {len(given)} bytes, but {pb.Dtype.Name(message.dtype)} "
                f"of shape {list(message.shape)} needs {size}"
            )
    return parts


def read(message: pb.Tensor, memory: memoryview) -> Tensor | NVFP4Tensor:
    """A tensor over `memory`, which is exactly its data and then its scales."""
    _, *sizes = measure(message)
    return assemble(message, over(memory, torch.uint8, [len(memory)]).split(sizes))


def over(memory: memoryview, dtype: torch.dtype, shape: Sequence[int], offset: int = 0) -> Tensor:
    """It keeps `memory` itself alive, and not only the object behind that."""
    if count := math.prod(shape):
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def measure(header: pb.Tensor) -> tuple[TensorForm, int, int]:
    """Checks a message's other fields, and says how long its `data` and `scales` must be."""
    if len(shape := header.shape) > _MAX_DIMENSIONS:
        raise ValueError(f"shape has {len(shape)} dimensions, over {_MAX_DIMENSIONS}")
    return _measure(header.dtype, len(header.global_scales), *shape[:])


@functools.lru_cache(maxsize=4096)
def _measure(dtype: pb.Dtype, given: int, *extents: int) -> tuple[TensorForm, int, int]:
    shape, values = list(extents), math.prod(extents)
    if not all(0 <= extent <= MAX_EXTENT for extent in shape):
        raise ValueError(f"shape is {shape}: each extent must be from 0 to {MAX_EXTENT}")
    if dtype != pb.DTYPE_NVFP4:
        plain = torch_dtype(dtype)
        if given:
            raise ValueError(f"global_scales is set, but dtype is {pb.Dtype.Name(dtype)}")
        return TensorForm(plain, extents), values * plain.itemsize, 0

    if len(shape) < 2 or shape[-1] % BLOCK or shape[-1] == 0:
        raise ValueError(f"shape is {shape}, not [..., rows, K] with K a positive multiple of 16")
    if given not in (1, matrices := math.prod(shape[:-2])):
        raise ValueError(
            f"global_scales has {given} values: it needs one, or one for each matrix ({matrices})"
        )
    return TensorForm(PACKED, extents), values // 2, values // BLOCK


def assemble(header: pb.Tensor, parts: Sequence[Tensor]) -> Tensor | NVFP4Tensor:
    """A tensor over flat bytes, which have the lengths that `measure` gave."""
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
