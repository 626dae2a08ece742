"""From a caller's arguments to a compute request. The server checks what it holds."""

import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fp4serve_client.errors import argument
from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.tensor import describe
from fp4serve_proto import TENSOR_ALIGNMENT, codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb

Activations = Tensor | NVFP4Tensor
Matrix = NVFP4Tensor | str | tuple[str, int]

# Of one result: the tensor whose device it goes to, the bytes of a column, and the number of
# columns or else the name of the weights that decide it.
_Output = tuple[Tensor, int, int | str]


class Request:
    """A message, and the tensors of its payload, which are not read until a link sends them."""

    __slots__ = ("headers", "message", "outputs", "parts", "payload_bytes")

    def __init__(self) -> None:
        self.message = pb.ComputeRequest()
        self.parts: list[tuple[int, Tensor]] = []  # with their offsets
        self.headers: list[tuple[pb.Tensor, tuple[Tensor, ...]]] = []
        self.outputs: list[_Output] = []
        self.payload_bytes = 0

    def add(self, tensor: Activations, header: pb.Tensor) -> Tensor:
        """Returns its values or codes."""
        parts = codec.write_header(tensor, header)
        header.offset = end = self.payload_bytes + -self.payload_bytes % TENSOR_ALIGNMENT
        for part in parts:
            self.parts.append((end, part))
            end += part.nbytes
        self.headers.append((header, parts))
        self.message.payload_bytes = self.payload_bytes = end
        return parts[0]

    def expect(self, rows: Tensor, out_dtype: torch.dtype | None, columns: int | str) -> None:
        column_bytes = (out_dtype.itemsize if out_dtype else 2) * (
            rows.shape[0] if rows.ndim else 0
        )
        self.outputs.append((rows, column_bytes, columns))

    def results_bytes(self, known_columns: Mapping[str, int]) -> int:
        """Too few, if some weights have not been met before."""
        total = 0
        for _, column_bytes, columns in self.outputs:
            n = known_columns.get(columns, 0) if isinstance(columns, str) else columns
            total += -total % TENSOR_ALIGNMENT + column_bytes * n
        return total

    def whole(self) -> pb.GroupedGemmRequest | pb.MoeRequest:
        """Turns it into a unary request, which holds its tensors."""
        for header, (data, *scales) in self.headers:
            header.offset, header.data = 0, codec.host_bytes(data).tobytes()
            header.scales = b"".join(map(codec.host_bytes, scales))
        return self.message.moe if self.message.HasField("moe") else self.message.grouped_gemm


def grouped_gemm(
    a: Activations,
    weights: NVFP4Tensor | str,
    group_sizes: Sequence[int] | Tensor,
    out_dtype: torch.dtype | None,
) -> Request:
    request = Request()
    problem = _add_problem(request, a, weights, out_dtype)
    with argument("group_sizes"):
        sizes = group_sizes.tolist() if isinstance(group_sizes, Tensor) else group_sizes
        problem.group_sizes.extend(list(map(operator.index, sizes)))
    return request


def gemm_batch(
    pairs: Sequence[tuple[Activations, Matrix]], out_dtype: torch.dtype | None
) -> Request:
    request = Request()
    with argument("pairs"):
        pairs = list(pairs)
    for index, pair in enumerate(pairs):
        with argument(f"pairs[{index}]"):
            a, b = pair
            weights, expert = b if isinstance(b, tuple) else (b, None)
            problem = _add_problem(request, a, weights, out_dtype, f"pairs[{index}]: ")
            if expert is None:
                problem.group_sizes.extend(a.shape[:1])
            else:
                problem.expert = operator.index(expert)
    return request


def moe(
    layer: str,
    x: Activations,
    topk_ids: Tensor,
    topk_weights: Tensor,
    out_dtype: torch.dtype | None,
) -> Request:
    request = Request()
    call = request.message.moe
    with argument("layer"):
        if not isinstance(layer, str):
            raise TypeError(f"expected a name, not {describe(layer)}: see put_weights")
        call.layer = layer
    with argument("x"):
        rows = request.add(x, header := call.x)
    with argument("topk_ids"):
        request.add(topk_ids, call.topk_ids)
    with argument("topk_weights"):
        request.add(topk_weights, call.topk_weights)
    _set_out_dtype(call, out_dtype)
    request.expect(rows, out_dtype, header.shape[-1] if rows.ndim else 0)
    return request


def _add_problem(
    request: Request,
    a: Activations,
    weights: NVFP4Tensor | str,
    out_dtype: torch.dtype | None,
    where: str = "",
) -> pb.Problem:
    problem = request.message.grouped_gemm.problems.add()
    with argument(f"{where}a"):
        rows = request.add(a, problem.a)
    columns: int | str
    with argument(f"{where}weights"):
        if isinstance(weights, str):
            problem.weights_name = columns = weights
        else:
            codes = request.add(weights, problem.inline_weights.matrices)
            columns = codes.shape[-2] if codes.ndim > 1 else 0
    _set_out_dtype(problem, out_dtype)
    request.expect(rows, out_dtype, columns)
    return problem


def _set_out_dtype(message: pb.Problem | pb.MoeRequest, out_dtype: torch.dtype | None) -> None:
    if out_dtype is not None:
        with argument("out_dtype"):
            message.out_dtype = codec.wire_dtype(out_dtype)
