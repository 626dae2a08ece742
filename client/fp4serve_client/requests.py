"""From a caller's arguments to request messages. The server checks what they hold."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

import grpc
import torch
from torch import Tensor

from fp4serve_client.errors import Error, argument
from fp4serve_kernels import MoELayer, NVFP4Tensor
from fp4serve_kernels.layers.layer import as_input_scales
from fp4serve_kernels.tensor import describe
from fp4serve_proto import MAX_MESSAGE_BYTES, codec
from fp4serve_proto.v1 import fp4serve_pb2 as pb

Activations = Tensor | NVFP4Tensor
Matrix = NVFP4Tensor | str | tuple[str, int]

_CHUNK_BYTES = 1 << 20


def grouped_gemm(
    a: Activations,
    weights: NVFP4Tensor | str,
    group_sizes: Sequence[int] | Tensor,
    out_dtype: torch.dtype | None,
) -> pb.GroupedGemmRequest:
    _check_size([a, weights])
    request = pb.GroupedGemmRequest()
    problem = _add_problem(request, a, weights, out_dtype)
    with argument("group_sizes"):
        sizes = group_sizes.tolist() if isinstance(group_sizes, Tensor) else group_sizes
        problem.group_sizes.extend(map(operator.index, sizes))
    return request


def gemm_batch(
    pairs: Sequence[tuple[Activations, Matrix]], out_dtype: torch.dtype | None
) -> pb.GroupedGemmRequest:
    with argument("pairs"):
        _check_size(itertools.chain.from_iterable(pairs))
    request = pb.GroupedGemmRequest()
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
) -> pb.MoeRequest:
    tensors = {"x": x, "topk_ids": topk_ids, "topk_weights": topk_weights}
    _check_size(tensors.values())
    with argument("layer"):
        if not isinstance(layer, str):
            raise TypeError(f"expected a name, not {describe(layer)}: see put_weights")
        request = pb.MoeRequest(layer=layer)
    for name, tensor in tensors.items():
        with argument(name):
            codec.write(tensor, getattr(request, name))
    _set_out_dtype(request, out_dtype)
    return request


def put_weights(
    name: str, w: NVFP4Tensor | MoELayer, bias: Tensor | None
) -> Iterator[pb.PutWeightsRequest]:
    """Not a generator, so that a bad argument is raised here and not in gRPC's thread."""
    with argument("name"):
        first = pb.PutWeightsRequest(header={"name": name})
    if not isinstance(w, MoELayer):
        parts = _declare_weights(first.header.weights, w, bias, "w", "bias")
    elif bias is None:
        parts = _declare_layer(first.header.layer, w)
    else:
        raise Error(grpc.StatusCode.INVALID_ARGUMENT, "bias: a layer holds its own")
    chunks = (
        pb.PutWeightsRequest(chunk=codec.to_bytes(chunk))
        for part in parts
        for chunk in part.split(_CHUNK_BYTES)
    )
    return itertools.chain([first], chunks, [pb.PutWeightsRequest(commit={})])


def _declare_weights(
    header: pb.Weights, w: NVFP4Tensor, bias: Tensor | None, w_name: str, bias_name: str
) -> list[Tensor]:
    """Returns the bytes that have to follow."""
    with argument(w_name):
        parts = codec.write_header(w, header.matrices)
    if bias is not None:
        with argument(bias_name):
            parts += codec.write_header(bias, header.bias)
    return parts


def _declare_layer(header: pb.Layer, layer: MoELayer) -> list[Tensor]:
    parts = []
    for name in codec.PROJECTIONS:
        w, bias = getattr(layer, name), getattr(layer, f"{name}_bias")
        if w is not None or bias is not None:
            parts += _declare_weights(getattr(header, name), w, bias, name, f"{name}_bias")
    for name in ("activation", "limit", "alpha", "router_weight_on_input", "first_expert"):
        if (value := getattr(layer, name)) is not None:
            with argument(name):
                setattr(header, name, value)
    for name in ("input_scale", "down_input_scale"):
        if (value := getattr(layer, name)) is not None:
            with argument("w"):
                getattr(header, f"{name}s").extend(as_input_scales(value, name).tolist())
    return parts


def _check_size(operands: Iterable[object]) -> None:
    """A server cannot refuse what protobuf cannot encode."""
    total = 0
    for operand in operands:
        if isinstance(operand, NVFP4Tensor):
            total += operand.data.nbytes + operand.scales.nbytes
        elif isinstance(operand, Tensor):
            total += operand.nbytes
    if total > MAX_MESSAGE_BYTES:
        raise Error(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"the tensors take {total} bytes, and no server accepts over {MAX_MESSAGE_BYTES} in "
            "one request: send fewer rows, and upload weights with put_weights",
        )


def _add_problem(
    request: pb.GroupedGemmRequest,
    a: Activations,
    weights: NVFP4Tensor | str,
    out_dtype: torch.dtype | None,
    where: str = "",
) -> pb.Problem:
    problem = request.problems.add()
    with argument(f"{where}a"):
        codec.write(a, problem.a)
    with argument(f"{where}weights"):
        if isinstance(weights, str):
            problem.weights_name = weights
        else:
            codec.write(weights, problem.inline_weights.matrices)
    _set_out_dtype(problem, out_dtype)
    return problem


def _set_out_dtype(message: pb.Problem | pb.MoeRequest, out_dtype: torch.dtype | None) -> None:
    if out_dtype is not None:
        with argument("out_dtype"):
            message.out_dtype = codec.wire_dtype(out_dtype)
