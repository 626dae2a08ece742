"""From a compute request to its checked form. values.py then checks what the payload holds."""

from collections.abc import Sequence
from typing import Any

import torch
from grpc import StatusCode

from fp4serve_kernels import PreparedLayer
from fp4serve_kernels.runtime import (
    BLOCK,
    PACKED,
    as_number_scale,
    check_expert,
    check_group_count,
    check_group_sizes,
    check_rows,
    check_slots,
    check_weight_shape,
    moe_slot_bytes,
    result_dtype,
)
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, codec
from fp4serve_server.calls.tasks import Form, GemmTask, LayerTask, Located, Task
from fp4serve_server.errors import RequestError, field
from fp4serve_server.frontend.payloads import Payload
from fp4serve_server.limits import MAX_PROBLEMS, Limits
from fp4serve_server.models.registry import Registry

Request = pb.GroupedGemmRequest | pb.MoeRequest

_FEW_PROBLEMS = 64


class Decoder:
    def __init__(self, registry: Registry, limits: Limits, merges: bool) -> None:
        self._registry, self._limits, self._merges = registry, limits, merges

    def decode(self, request: Request, payload: Payload) -> Form:
        answer = pb.ComputeResponse()
        tasks: list[Task] = []
        if isinstance(request, pb.MoeRequest):
            operation = "moe"
            tasks.append(task := self._layer_task(request, payload))
            answer.moe.activations = task.layer.activations
            with field("x"):
                _add_result(task, answer.moe.result, answer, payload)
        else:
            operation = "grouped_gemm"
            if not 0 < (count := len(request.problems)) <= MAX_PROBLEMS:
                raise RequestError(
                    f"problems: there are {count}, and a request takes 1 to {MAX_PROBLEMS}"
                )
            for index, problem in enumerate(request.problems[:]):
                with field(f"problems[{index}]"):
                    tasks.append(self._gemm_task(index, problem, payload))
                    _add_result(tasks[-1], answer.grouped_gemm.results.add(), answer, payload)
        is_quick = len(tasks) <= _FEW_PROBLEMS and all(task.resident for task in tasks)
        sizes = payload.size, answer.results_bytes
        return Form(operation, tasks, self._limits, *sizes, answer.SerializeToString(), is_quick)

    def _layer_task(self, request: pb.MoeRequest, payload: Payload) -> LayerTask:
        with field("layer"):
            resident = self._registry.get(name := request.layer)
            if not isinstance(layer := resident.weights, PreparedLayer):
                raise ValueError(f"{name!r} is a weight set, and not a layer")
        hidden = layer.gate_up.spec.k
        with field():
            rows = _rows("x", request.x, request.out_dtype, hidden, hidden, payload)
            ids = _plain("topk_ids", request.topk_ids, payload)
            weights = _plain("topk_weights", request.topk_weights, payload)
            check_slots(rows["rows"], ids.form, weights.form)
        top_k = ids.form.shape[1]
        if (needed := top_k * moe_slot_bytes(layer)) > self._limits.workspace_bytes:
            raise RequestError(
                f"topk_ids: one token with k = {top_k} needs a workspace of {needed} bytes, "
                f"over the limit of {self._limits.workspace_bytes}: raise --workspace-bytes",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        key = (resident, rows["dtype"], rows["out_dtype"], top_k) if self._merges else None
        return LayerTask(
            **rows,
            path="x",
            index=0,
            resident=resident,
            key=key,
            name=name,
            layer=layer,
            top_k=top_k,
            token_workspace=needed,
            ids=ids,
            weights=weights,
        )

    def _gemm_task(self, index: int, problem: pb.Problem, payload: Payload) -> GemmTask:
        if (given := problem.WhichOneof("weights")) is None:
            raise ValueError("neither weights_name nor inline_weights is set")
        with field(given):
            if given == "inline_weights":
                resident, inline = None, _inline(problem.inline_weights, payload)
                experts, n, k = check_weight_shape(tuple(inline["matrices"].form.shape))
            else:
                resident, inline = self._registry.get(name := problem.weights_name), {}
                if isinstance(resident.weights, PreparedLayer):
                    raise ValueError(f"{name!r} is a layer, which takes only Moe calls")
                experts, n, k = resident.weights.spec[:3]
        rows = _rows("a", problem.a, problem.out_dtype, n, k, payload)
        merges = resident and self._merges
        return GemmTask(
            **rows,
            path=f"problems[{index}].a",
            index=index,
            resident=resident,
            key=(resident, rows["dtype"], rows["out_dtype"]) if merges else None,
            group_sizes=_group_sizes(problem, rows["rows"], experts),
            first_expert=problem.expert,
            inline=inline,
        )


def _rows(
    name: str, header: pb.Tensor, asked: pb.Dtype, n: int, k: int, payload: Payload
) -> dict[str, Any]:
    """The fields of a task that its activations decide."""
    with field(name):
        _, form, span = payload.locate(header)
    check_rows(form, k, name)
    packed, rows = form.dtype is PACKED, form.shape[0]
    with field(name):
        global_scale = as_number_scale(header.global_scales[0]) if packed else 1.0
    with field("out_dtype"):
        out_dtype = result_dtype(form, codec.torch_dtype(asked) if asked else None)
    value_width = k // 2 if packed else 2 * k
    return {
        "rows": rows,
        "k": k,
        "n": n,
        "dtype": torch.uint8 if packed else form.dtype,
        "out_dtype": out_dtype,
        "global_scale": global_scale,
        "values": span.start,
        "value_width": value_width,
        "scales": span.start + rows * value_width,
        "scale_width": k // BLOCK if packed else 0,
        "out": 0,
        "out_width": n * out_dtype.itemsize,
    }


def _plain(name: str, header: pb.Tensor, payload: Payload) -> Located:
    with field(name):
        if header.dtype == pb.DTYPE_NVFP4:
            raise ValueError("dtype is DTYPE_NVFP4, where plain values are needed")
        return payload.locate(header)


def _inline(weights: pb.Weights, payload: Payload) -> dict[str, Located]:
    found = {}
    for name in ("matrices", "bias") if weights.HasField("bias") else ("matrices",):
        with field(name):
            found[name] = payload.locate(getattr(weights, name))
    if (dtype := found["matrices"].form.dtype) is not PACKED:
        raise TypeError(f"weights must be NVFP4, not {dtype}: see quantize()")
    return found


def _group_sizes(problem: pb.Problem, rows: int, experts: int) -> list[int]:
    given: Sequence[int] = problem.group_sizes
    if not problem.HasField("expert"):
        check_group_count(len(given), experts)  # before millions are copied
        return check_group_sizes(given[:], rows, experts)
    if given:
        raise ValueError("expert and group_sizes are both set: choose one")
    check_expert(problem.expert, experts)
    return [rows]


def _add_result(
    task: Task, result: pb.Result, answer: pb.ComputeResponse, payload: Payload
) -> None:
    """Gives the task its place among the results."""
    task.out = answer.results_bytes + -answer.results_bytes % TENSOR_ALIGNMENT
    if (total := task.out + task.rows * task.out_width) > payload.limit:
        raise RequestError(
            f"its result, {task.out_dtype} {[task.rows, task.n]}, brings the reply to {total} "
            f"bytes, over the limit of {payload.limit}: send fewer rows, or raise {payload.flag}",
            StatusCode.RESOURCE_EXHAUSTED,
        )
    answer.results_bytes, out = total, result.out
    result.weights_version = task.resident.version if task.resident else ""
    out.dtype, out.offset = codec.wire_dtype(task.out_dtype), task.out
    out.shape.extend((task.rows, task.n))
