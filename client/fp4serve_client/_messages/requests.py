"""Builds compute requests from a caller's arguments."""

import operator
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp4serve_client._messages.errors import argument, invalid
from fp4serve_client._messages.responses import ResultSpec
from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.runtime import describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, codec
from fp4serve_proto.wire.memory import borrowed_bytes, new_result

Activations = Tensor | NVFP4Tensor
OutDtype = torch.dtype | None
Weights = NVFP4Tensor | str
Matrix = Weights | tuple[str, int]
MoeArguments = tuple[str, Activations, Tensor, Tensor, OutDtype]
_Call = pb.Problem | pb.MoeRequest
_Values = tuple[Sequence[float], Sequence[int]]  # global scales, group sizes

_MAX_CACHED_SPECS = 4096


class Output(NamedTuple):
    device_source_index: int  # The result goes to the device of this part.
    dtype: torch.dtype
    rows: int
    columns: int | str  # A string names the resident weights that decide the number.


@dataclass(slots=True)
class RequestSpec:
    """Requests with the same names, shapes and dtypes share one."""

    spans: Sequence[tuple[int, int]]  # (offset, length) of each part
    payload_bytes: int
    outputs: Sequence[Output]
    latest: tuple[_Values | None, bytes]  # The last message is reused while its values repeat.
    latest_pinned: tuple[bytes, tuple[str, ...], bytes] = b"", (), b""  # message, versions, result

    def check_shape(self, out: Tensor) -> None:
        """Only the response can confirm the N of resident weights."""
        _, _, rows, columns = self.outputs[0]
        n = "N" if isinstance(columns, str) else columns
        if out.ndim != 2 or len(out) != rows or n not in ("N", out.shape[1]):
            raise invalid(f"out has shape {list(out.shape)}, but the result is [{rows}, {n}]")

    def message_with(self, values: _Values) -> bytes:
        latest_values, data = self.latest
        if values != latest_values:
            message = pb.ComputeRequest.FromString(data)
            if message.HasField("moe"):
                message.moe.x.global_scales[:] = values[0]
            else:
                problem = message.grouped_gemm.problems[0]
                problem.a.global_scales[:] = values[0]
                with argument("group_sizes"):
                    problem.group_sizes[:] = values[1]
            data = message.SerializeToString()
            self.latest = values, data
        return data

    def pin(self, data: bytes, versions: tuple[str, ...]) -> bytes:
        latest_data, latest_versions, pinned = self.latest_pinned
        if data != latest_data or versions != latest_versions:
            pinned = _with_versions(data, versions)
            self.latest_pinned = data, versions, pinned
        return pinned


# No key holds a global scale or a group size, since a growing cache sets off slow collections.
SpecCache = OrderedDict[Hashable, RequestSpec]


@dataclass(slots=True)
class Request:
    spec: RequestSpec
    message: bytes
    parts: Sequence[Tensor]
    out: Tensor | None = None
    moe: MoeArguments | None = None  # Each shard's request is cut from these.
    versions: tuple[str, ...] = ()  # The message requires these, one for each result; "" is any.
    results_room: int = 0  # bytes
    expected: Sequence[ResultSpec] = ()
    preallocated: Sequence[Tensor] = ()
    out_is_scratch: bool = False  # `out` is dense, on the host, and may be spoilt by a failure.

    def require(self, versions: tuple[str, ...]) -> None:
        if versions != self.versions:
            self.message = self.spec.pin(self.message, versions)
            self.versions = versions

    def whole(self) -> pb.GroupedGemmRequest | pb.MoeRequest:
        """Return the unary form, which holds its tensors."""
        message = pb.ComputeRequest.FromString(self.message)
        call = message.moe if self.moe else message.grouped_gemm
        parts = iter(self.parts)
        for header in codec.tensors(call):
            header.offset = 0
            header.data = borrowed_bytes(next(parts)).tobytes()
            if header.dtype == pb.DTYPE_NVFP4:
                header.scales = borrowed_bytes(next(parts)).tobytes()
        return call

    def expect_results(self, known_columns: Mapping[str, int]) -> None:
        """Set `expected` and `results_room`. Weights that are new to us count as 0 columns."""
        expected = []
        end = 0
        for _, dtype, rows, columns in self.spec.outputs:
            n = known_columns.get(columns, 0) if isinstance(columns, str) else columns
            offset = end + -end % TENSOR_ALIGNMENT
            expected.append((dtype, (rows, n), offset))
            end = offset + rows * n * dtype.itemsize
        self.expected, self.results_room = expected, end
        self.preallocated = ()

    def preallocate(self) -> None:
        """Allocate the expected results, while the server is computing them."""
        self.preallocated = [
            new_result(shape, dtype, self.device_of(index))
            for index, (dtype, shape, _) in enumerate(self.expected)
        ]

    def device_of(self, index: int) -> torch.device:
        return self.parts[self.spec.outputs[index].device_source_index].device

    def destination(self, index: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        if (out := self.out) is not None:
            if out.shape != shape or out.dtype != dtype:
                raise invalid(f"out has shape {list(out.shape)}, but the result is {list(shape)}")
            increment_version(out)  # Autograd cannot see a write by address.
            return out
        if self.preallocated and self.expected[index][:2] == (dtype, shape):
            return self.preallocated[index]
        return new_result(shape, dtype, self.device_of(index))


def grouped_gemm(
    a: Activations,
    weights: Weights,
    group_sizes: Sequence[int] | Tensor,
    out_dtype: OutDtype,
    out: Tensor | None = None,
    cache: SpecCache | None = None,
) -> Request:
    with argument("group_sizes"):
        given = group_sizes.tolist() if isinstance(group_sizes, Tensor) else group_sizes
        sizes = tuple(map(operator.index, given))
    out_dtype = out_dtype if out is None else _dtype_of_out(out, out_dtype)
    key, parts, scales = _cache_key(a, weights, out_dtype)
    spec = cache.get(key) if cache else None
    if not spec:
        builder = RequestBuilder()
        builder.add_problem(a, weights, out_dtype)
        spec = builder.finish(key, cache)
        parts = builder.parts
    if out is not None:
        spec.check_shape(out)
    return Request(spec, spec.message_with((scales, sizes)), parts, out)


def gemm_batch(pairs: Sequence[tuple[Activations, Matrix]], out_dtype: OutDtype) -> Request:
    builder = RequestBuilder()
    with argument("pairs"):
        pairs = list(pairs)
    for index, pair in enumerate(pairs):
        with argument(f"pairs[{index}]"):
            a, b = pair
            weights, expert = b if isinstance(b, tuple) else (b, None)
            problem = builder.add_problem(a, weights, out_dtype, f"pairs[{index}]: ")
            if expert is None:
                problem.group_sizes.extend(a.shape[:1])
            else:
                problem.expert = operator.index(expert)
    spec = builder.finish(None, None)
    return Request(spec, spec.latest[1], builder.parts)


def moe(
    layer: str,
    x: Activations,
    ids: Tensor,
    weights: Tensor,
    out_dtype: OutDtype,
    out: Tensor | None = None,
    cache: SpecCache | None = None,
) -> Request:
    out_dtype = out_dtype if out is None else _dtype_of_out(out, out_dtype)
    x_key, parts, scales = _cache_key(x, layer, out_dtype)
    key = None
    if x_key and isinstance(ids, Tensor) and isinstance(weights, Tensor):
        key = x_key, ids.dtype, ids.shape, weights.dtype, weights.shape
    spec = cache.get(key) if cache else None
    if not spec:
        builder = RequestBuilder()
        builder.add_moe(layer, out_dtype, x=x, topk_ids=ids, topk_weights=weights)
        spec = builder.finish(key, cache)
    if out is not None:
        spec.check_shape(out)
    arguments = layer, x, ids, weights, out_dtype
    return Request(spec, spec.message_with((scales, ())), (*parts, ids, weights), out, arguments)


def _with_versions(data: bytes, versions: tuple[str, ...]) -> bytes:
    message = pb.ComputeRequest.FromString(data)
    calls: Sequence[_Call] = (
        [message.moe] if message.HasField("moe") else message.grouped_gemm.problems
    )
    for index, call in enumerate(calls):
        call.version = versions[index] if versions else ""
    return message.SerializeToString()


def _cache_key(
    a: object, name: object, out_dtype: object
) -> tuple[Hashable, Sequence[Tensor], Sequence[float]]:
    """Return a key, or None for what cannot be cached, with the parts and scales of `a`."""
    is_plain = isinstance(name, str) and isinstance(out_dtype, OutDtype)
    if isinstance(a, NVFP4Tensor):
        scale = a.global_scale
        scales = [scale] if isinstance(scale, float) else scale.flatten().tolist()
        key = (name, out_dtype, a.data.shape, a.scales.shape) if is_plain else None
        return key, (a.data, a.scales), scales
    if isinstance(a, Tensor):
        return (name, out_dtype, a.dtype, a.shape) if is_plain else None, (a,), ()
    return None, (), ()


def _dtype_of_out(out: object, out_dtype: object) -> torch.dtype:
    if not isinstance(out, Tensor):
        raise invalid(f"out must be a tensor, not {describe(out)}")
    if out.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise invalid(f"out must be float16, bfloat16 or float32, not {out.dtype}")
    if out_dtype not in (None, out.dtype):
        raise invalid(f"out is {out.dtype}, but out_dtype is {out_dtype}")
    if out.is_meta or out.layout != torch.strided:
        raise invalid("out must be a strided tensor on the CPU or a GPU")
    if 0 in out.stride() and not out.is_contiguous():
        raise invalid(f"out has strides {out.stride()}, so its elements share memory")
    if out.requires_grad or (out.is_inference() and not torch.is_inference_mode_enabled()):
        raise invalid("out cannot be written: it requires grad, or was made in inference mode")
    return out.dtype


class RequestBuilder:
    def __init__(self) -> None:
        self._message = pb.ComputeRequest()
        self.parts: list[Tensor] = []
        self._spans: list[tuple[int, int]] = []
        self._outputs: list[Output] = []

    def add_problem(
        self, a: Activations, weights: Weights, out_dtype: OutDtype, where: str = ""
    ) -> pb.Problem:
        problem = self._message.grouped_gemm.problems.add()
        first = len(self.parts)
        with argument(f"{where}a"):
            self._add_tensor(a, problem.a)
        columns: int | str
        with argument(f"{where}weights"):
            if isinstance(weights, str):
                problem.weights_name = columns = weights
            else:
                self._add_tensor(weights, problem.inline_weights.matrices)
                columns = (0, 0, *weights.shape)[-2]
        self._add_output(first, problem, out_dtype, columns)
        return problem

    def add_moe(self, layer: str, out_dtype: OutDtype, **tensors: Activations) -> None:
        call = self._message.moe
        with argument("layer"):
            if not isinstance(layer, str):
                given = describe(layer)
                raise TypeError(f"expected a name from put_weights or list_weights, not {given}")
            call.layer = layer
        for name, tensor in tensors.items():
            with argument(name):
                self._add_tensor(tensor, getattr(call, name))
        self._add_output(0, call, out_dtype, call.x.shape[-1] if call.x.shape else 0)

    def finish(self, key: Hashable, cache: SpecCache | None) -> RequestSpec:
        self._message.payload_bytes = size = sum(self._spans[-1]) if self._spans else 0
        latest = None, self._message.SerializeToString()
        spec = RequestSpec(self._spans, size, self._outputs, latest)
        if key and cache is not None:
            cache[key] = spec
            if len(cache) > _MAX_CACHED_SPECS:
                cache.popitem(last=False)
        return spec

    def _add_tensor(self, tensor: Activations, header: pb.Tensor) -> None:
        end = sum(self._spans[-1]) if self._spans else 0
        header.offset = offset = end + -end % TENSOR_ALIGNMENT
        for part in codec.write_header(tensor, header):
            self.parts.append(part)
            self._spans.append((offset, part.nbytes))
            offset += part.nbytes

    def _add_output(self, first: int, call: _Call, out_dtype: OutDtype, columns: int | str) -> None:
        if out_dtype is not None:
            with argument("out_dtype"):
                call.out_dtype = codec.wire_dtype(out_dtype)
        a = self.parts[first]
        dtype = out_dtype or (torch.float16 if a.dtype == torch.float16 else torch.bfloat16)
        self._outputs.append(Output(first, dtype, (*a.shape, 0)[0], columns))
