"""From a caller's arguments to a compute request. The server checks what it holds."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_client._messages.errors import argument
from fp4serve_client._messages.replies import Reply
from fp4serve_kernels import NVFP4Tensor
from fp4serve_kernels.runtime import describe
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, codec
from fp4serve_proto.wire.memory import host_bytes

Activations = Tensor | NVFP4Tensor
Matrix = NVFP4Tensor | str | tuple[str, int]

_MOST_FORMS = 4096


class Output(NamedTuple):
    home: int  # the part whose device it goes to
    column_bytes: int
    columns: int | str  # or the name of the weights that decide it


@dataclass(slots=True)
class Form:
    """A request without its tensors' contents: see heads.py."""

    message: bytes  # a ComputeRequest
    spans: Sequence[tuple[int, int]]  # the offset and the length of each part of the payload
    payload_bytes: int
    outputs: Sequence[Output]
    last_reply: Reply | None = None

    def results_bytes(self, known_columns: Mapping[str, int]) -> int:
        """Too few, if some weights have not been met before."""
        total = 0
        for _, column_bytes, columns in self.outputs:
            n = known_columns.get(columns, 0) if isinstance(columns, str) else columns
            total += -total % TENSOR_ALIGNMENT + column_bytes * n
        return total


class LayerArguments(NamedTuple):
    layer: str
    x: Activations
    ids: Tensor
    weights: Tensor
    out_dtype: torch.dtype | None


class Request(NamedTuple):
    form: Form
    parts: Sequence[Tensor]  # which are not read until a link sends them
    layer_arguments: LayerArguments | None = None  # from which shards' requests are made

    def whole(self) -> pb.GroupedGemmRequest | pb.MoeRequest:
        """As a unary request, which holds its tensors."""
        message, parts = pb.ComputeRequest.FromString(self.form.message), iter(self.parts)
        call, headers = message.moe, []
        if message.HasField("moe"):
            headers = [call.x, call.topk_ids, call.topk_weights]
        for problem in message.grouped_gemm.problems:
            inline = [problem.inline_weights.matrices] if problem.HasField("inline_weights") else []
            headers += [problem.a, *inline]
        for header in headers:
            header.offset, header.data = 0, host_bytes(next(parts)).tobytes()
            if header.dtype == pb.DTYPE_NVFP4:
                header.scales = host_bytes(next(parts)).tobytes()
        return call if message.HasField("moe") else message.grouped_gemm


_forms: dict[Hashable, Form] = {}


def grouped_gemm(
    a: Activations,
    weights: NVFP4Tensor | str,
    group_sizes: Sequence[int] | Tensor,
    out_dtype: torch.dtype | None,
) -> Request:
    with argument("group_sizes"):
        given = group_sizes.tolist() if isinstance(group_sizes, Tensor) else group_sizes
        sizes = tuple(map(operator.index, given))
    kind, parts = _kind_of(a, weights, out_dtype)
    if form := _forms.get(key := kind and (kind, sizes)):
        return Request(form, parts)
    draft = _Draft()
    problem = draft.add_problem(a, weights, out_dtype)
    with argument("group_sizes"):
        problem.group_sizes.extend(sizes)
    return draft.finish(key)


def gemm_batch(
    pairs: Sequence[tuple[Activations, Matrix]], out_dtype: torch.dtype | None
) -> Request:
    draft = _Draft()
    with argument("pairs"):
        pairs = list(pairs)
    for index, pair in enumerate(pairs):
        with argument(f"pairs[{index}]"):
            a, b = pair
            weights, expert = b if isinstance(b, tuple) else (b, None)
            problem = draft.add_problem(a, weights, out_dtype, f"pairs[{index}]: ")
            if expert is None:
                problem.group_sizes.extend(a.shape[:1])
            else:
                problem.expert = operator.index(expert)
    return draft.finish(None)


def moe(
    layer: str, x: Activations, ids: Tensor, weights: Tensor, out_dtype: torch.dtype | None
) -> Request:
    kind, parts = _kind_of(x, layer, out_dtype)
    key, arguments = None, LayerArguments(layer, x, ids, weights, out_dtype)
    if kind and isinstance(ids, Tensor) and isinstance(weights, Tensor):
        key = kind, ids.dtype, ids.shape, weights.dtype, weights.shape
    if form := _forms.get(key):
        return Request(form, (*parts, ids, weights), arguments)
    draft = _Draft()
    call = draft.message.moe
    with argument("layer"):
        if not isinstance(layer, str):
            raise TypeError(
                f"expected a name from put_weights or list_weights, not {describe(layer)}"
            )
        call.layer = layer
    for name, tensor in {"x": x, "topk_ids": ids, "topk_weights": weights}.items():
        with argument(name):
            draft.add(tensor, getattr(call, name))
    draft.expect(0, call, out_dtype, call.x.shape[-1] if call.x.shape else 0)
    return draft.finish(key)._replace(layer_arguments=arguments)


def _kind_of(a: object, name: object, out_dtype: object) -> tuple[Hashable, tuple[Tensor, ...]]:
    """What of these decides a form, and the activations' parts. None if they cannot be a key."""
    if isinstance(name, str) and (out_dtype is None or isinstance(out_dtype, torch.dtype)):
        if isinstance(a, NVFP4Tensor) and isinstance(a.global_scale, float):
            shapes = a.data.shape, a.scales.shape
            return (name, out_dtype, a.global_scale, shapes), (a.data, a.scales)
        if isinstance(a, Tensor):
            return (name, out_dtype, a.dtype, a.shape), (a,)
    return None, ()


class _Draft:
    def __init__(self) -> None:
        self.message = pb.ComputeRequest()
        self._parts: list[Tensor] = []
        self._spans: list[tuple[int, int]] = []
        self._outputs: list[Output] = []
        self._end = 0

    def add(self, tensor: Activations, header: pb.Tensor) -> None:
        parts = codec.write_header(tensor, header)
        header.offset = self._end = self._end + -self._end % TENSOR_ALIGNMENT
        for part in parts:
            self._parts.append(part)
            self._spans.append((self._end, part.nbytes))
            self._end += part.nbytes

    def add_problem(
        self,
        a: Activations,
        weights: NVFP4Tensor | str,
        out_dtype: torch.dtype | None,
        where: str = "",
    ) -> pb.Problem:
        problem, home = self.message.grouped_gemm.problems.add(), len(self._parts)
        with argument(f"{where}a"):
            self.add(a, problem.a)
        columns: int | str
        with argument(f"{where}weights"):
            if isinstance(weights, str):
                problem.weights_name = columns = weights
            else:
                self.add(weights, problem.inline_weights.matrices)
                columns = (0, 0, *weights.shape)[-2]
        self.expect(home, problem, out_dtype, columns)
        return problem

    def expect(
        self,
        home: int,
        call: pb.Problem | pb.MoeRequest,
        out_dtype: torch.dtype | None,
        columns: int | str,
    ) -> None:
        if out_dtype is not None:
            with argument("out_dtype"):
                call.out_dtype = codec.wire_dtype(out_dtype)
        rows = (*self._parts[home].shape, 0)[0]
        self._outputs.append(Output(home, rows * (out_dtype or torch.float16).itemsize, columns))

    def finish(self, key: Hashable) -> Request:
        self.message.payload_bytes = self._end
        form = Form(self.message.SerializeToString(), self._spans, self._end, self._outputs)
        if key is not None:
            if len(_forms) >= _MOST_FORMS:
                _forms.clear()
            _forms[key] = form
        return Request(form, self._parts)
