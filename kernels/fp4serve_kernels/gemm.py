"""From a caller's tensors, wherever and however they lie, to problems and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp4serve_kernels import chooser
from fp4serve_kernels.checks import MAX_EXTENT, check_group_count, check_group_sizes
from fp4serve_kernels.devices import resolve_device
from fp4serve_kernels.problem import Problem
from fp4serve_kernels.resident import check_weights, make_resident
from fp4serve_kernels.tensor import NVFP4Tensor, dense_copy, is_dense
from fp4serve_kernels.untraced import untraced
from fp4serve_kernels.weights import PreparedWeights

_COPY_ALIGNMENT = 16  # of cp.async and TMA


class Call:
    """One problem, for activations that are already checked against the weights."""

    def __init__(
        self,
        a: Tensor | NVFP4Tensor,
        weights: PreparedWeights,
        group_sizes: Sequence[int] | Tensor,
        dtype: torch.dtype,
        *,
        expert: int | None = None,
        out: Tensor | None = None,
    ) -> None:
        device, rows = weights.device, a.shape[0]
        values = placed(a.data if isinstance(a, NVFP4Tensor) else a, device)
        sizes = _group_sizes(
            group_sizes, rows, weights.spec.experts if expert is None else 1, device
        )
        if out is not None and _can_write(out, values):
            result = out
        else:
            result = torch.empty((rows, weights.spec.n), dtype=dtype, device=device)
        self.problem = Problem(values, None, weights, sizes, result, expert or 0)
        self._out, self._home = out, a.device

        if isinstance(a, NVFP4Tensor):
            self.problem.a_scales = placed(a.scales, device)
            if isinstance(a.global_scale, Tensor):
                self.problem.row_scales = placed(a.global_scale.to(device).expand(rows), device)
            else:
                self.problem.a_global_scale = a.global_scale

    def result(self) -> Tensor:
        if self._out is None:
            return self.problem.out.to(self._home)
        return self._out if self._out is self.problem.out else self._out.copy_(self.problem.out)


@untraced
def run(calls: Sequence[Call]) -> list[Tensor]:
    chooser.run([call.problem for call in calls])
    return [call.result() for call in calls]


def as_prepared(weights: PreparedWeights | NVFP4Tensor, a: object) -> PreparedWeights:
    """Weights that are not prepared are, for this call, on whichever operand's GPU."""
    if isinstance(weights, PreparedWeights):
        return weights
    if torch.compiler.is_compiling():
        raise TypeError("under torch.compile, weights must come from prepare()")
    return _prepare_once(weights, a)


@untraced
def _prepare_once(weights: NVFP4Tensor, a: object) -> PreparedWeights:
    checked = check_weights(weights)
    home = a if isinstance(a, Tensor | NVFP4Tensor) and a.device.type == "cuda" else weights
    return make_resident(checked, resolve_device(home.device))


def is_placed(tensor: Tensor, device: torch.device) -> bool:
    """Whether the device's kernels can read it as it lies."""
    return is_dense(tensor) and tensor.device == device and not tensor.data_ptr() % _COPY_ALIGNMENT


def placed(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if is_placed(tensor, device) else dense_copy(tensor, device)


def _can_write(out: Tensor, a: Tensor) -> bool:
    if out.device != a.device or not is_dense(out):
        return False
    return out.data_ptr() >= a.data_ptr() + a.nbytes or a.data_ptr() >= out.data_ptr() + out.nbytes


def _group_sizes(
    sizes: Sequence[int] | Tensor, rows: int, experts: int, device: torch.device
) -> list[int] | Tensor:
    if not isinstance(sizes, Tensor):
        return check_group_sizes(sizes, rows, experts)
    if sizes.ndim != 1 or sizes.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"group_sizes must be a vector of int32 or int64, not {sizes.dtype} {list(sizes.shape)}"
        )
    if sizes.is_cpu or device.type == "cpu":
        return check_group_sizes(sizes.tolist(), rows, experts)
    check_group_count(len(sizes), experts)
    if sizes.dtype == torch.int64:
        sizes = sizes.clamp(0, MAX_EXTENT).int()
    return placed(sizes, device)
