"""Reads a planned layer, a few experts at a time, and checks every value."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fp4serve_kernels import MoELayer, NVFP4Tensor, quantize, runtime
from fp4serve_proto.checkpoints.reader import errors
from fp4serve_proto.checkpoints.reader.errors import CheckpointError, as_checkpoint_error
from fp4serve_proto.checkpoints.reader.layer_plan import LayerPlan, Matrices
from fp4serve_proto.checkpoints.reader.safetensors_file import StoredTensor

_CPU = torch.device("cpu")
_MAX_THREADS = 4
_MAGNITUDE_BITS = 0x77  # This clears the signs of a byte's two codes.


def read_layer(plan: LayerPlan, device: torch.device = _CPU) -> MoELayer:
    """Return the layer on the CPU. Weights that are not NVFP4 are quantised on `device`."""
    reader = _LayerReader(plan)
    arguments: dict[str, Any] = {}
    for matrices in plan.matrices:
        arguments |= reader.weights(matrices, device) | reader.biases(matrices)
    arguments |= reader.input_scales()
    reader.faults.raise_any(plan.name)
    return MoELayer(
        **arguments,
        activation=plan.expert_config.activation,
        limit=plan.expert_config.limit,
        alpha=plan.expert_config.alpha,
        router_weight_on_input=plan.expert_config.family.router_weight_on_input,
        first_expert=plan.experts.start,
    )


def check_values(plan: LayerPlan) -> None:
    """Make the same checks as `read_layer`, but keep and quantise nothing."""
    reader = _LayerReader(plan)
    for matrices in plan.matrices:
        reader.each_expert(matrices, lambda *_: None)
        reader.biases(matrices)
    reader.input_scales()
    reader.faults.raise_any(plan.name)


class _LayerReader:
    """Its results are valid only while `faults` is empty."""

    def __init__(self, plan: LayerPlan) -> None:
        self.plan = plan
        self.faults = errors.ValidationErrors()

    def weights(self, matrices: Matrices, device: torch.device) -> dict[str, NVFP4Tensor]:
        n, k = self.plan.shape.extents(matrices.roles[:1])
        count = len(self.plan.experts)
        stacks = {
            role: (
                torch.empty(count, n, k // 2, dtype=torch.uint8),
                torch.empty(count, n, k // runtime.BLOCK, dtype=torch.float8_e4m3fn),
                torch.empty(count, dtype=torch.float32),
            )
            for role in matrices.roles
        }

        def keep(index: int, role: str, matrix: Tensor | NVFP4Tensor) -> None:
            w = quantize(matrix.to(device)) if isinstance(matrix, Tensor) else matrix
            codes, scales, global_scales = stacks[role]
            codes[index], scales[index], global_scales[index] = w.data, w.scales, w.global_scale

        self.each_expert(matrices, keep)
        return {} if self.faults else {role: NVFP4Tensor(*stack) for role, stack in stacks.items()}

    def each_expert(
        self, matrices: Matrices, take: Callable[[int, str, Tensor | NVFP4Tensor], None]
    ) -> None:
        """Pass each valid expert's projections to `take`, as [N, K]."""

        def visit(index: int) -> None:
            for role, matrix in self._expert(matrices, index).items():
                take(index, role, matrix)

        with _pool() as pool:
            for outcome in [pool.submit(visit, index) for index in range(len(self.plan.experts))]:
                with self.faults.collect():
                    outcome.result()

    def biases(self, matrices: Matrices) -> dict[str, Tensor]:
        with self.faults.collect():
            if matrices.bias:
                stack = torch.stack([_finite(each, "a bias").float() for each in matrices.bias])
                return {f"{r}_bias": b.T for r, b in self._split(stack.T, matrices.roles).items()}
        return {}

    def input_scales(self) -> dict[str, Tensor]:
        named: dict[str, list[tuple[str, Tensor]]] = {}
        for matrices in self.plan.matrices:
            argument = "down_input_scale" if "down" in matrices.roles else "input_scale"
            for stored in matrices.input_scale:
                with self.faults.collect(), as_checkpoint_error():
                    scale = stored.read().reshape(())
                    runtime.check_input_scales(scale, stored.name)  # 1 / scale has this range too.
                    multiplier = 1 / scale if self.plan.layout.divides else scale
                    named.setdefault(argument, []).append((stored.name, multiplier))
        multipliers = {}
        for argument, pairs in named.items():
            names, scales = zip(*pairs, strict=True)
            multipliers[argument] = torch.stack(scales)
            with self.faults.collect(), as_checkpoint_error():
                runtime.check_spread(multipliers[argument], argument, names.__getitem__)
        return multipliers

    def _expert(self, matrices: Matrices, index: int) -> dict[str, Tensor | NVFP4Tensor]:
        def by_role(matrix: Tensor) -> dict[str, Tensor]:
            upright = matrix.T if self.plan.shape.transposed else matrix
            return self._split(upright, matrices.roles)

        if not self.plan.layout.quantized:
            return {**by_role(_finite(matrices.weights[index], "a weight"))}
        scales = matrices.scales[index].read()
        with as_checkpoint_error():
            runtime.check_block_scales(scales, matrices.scales[index].name, allow_nan=False)
            multiplier = self._global_scale(matrices.global_scale[index])
        packed = matrices.weights[index].read()
        if multiplier == 0 and (packed & _MAGNITUDE_BITS).any():
            raise CheckpointError(
                f"{matrices.global_scale[index].name} is 0, but its weights are not"
            )
        codes = by_role(packed)
        return {r: NVFP4Tensor(codes[r], part, multiplier) for r, part in by_role(scales).items()}

    def _global_scale(self, stored: StoredTensor) -> Tensor:
        scale = stored.read().reshape(())
        runtime.check_global_scales(scale, stored.name)
        if not self.plan.layout.divides:
            return scale
        inverse = 1 / scale
        runtime.refuse_any(inverse.isinf(), scale, stored.name, "weights cannot be divided by it")
        return inverse

    def _split(self, rows: Tensor, roles: Sequence[str]) -> dict[str, Tensor]:
        if self.plan.expert_config.family.interleaved:
            return {role: rows[first :: len(roles)] for first, role in enumerate(roles)}
        return dict(zip(roles, rows.chunk(len(roles)), strict=True))


@contextlib.contextmanager
def _pool() -> Iterator[ThreadPoolExecutor]:
    """Replace torch's threads, which on a busy host make small operations 20 times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _finite(stored: StoredTensor, what: str) -> Tensor:
    values = stored.read()
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        with as_checkpoint_error():
            runtime.refuse_any(~values.isfinite(), values, stored.name, f"{what} must be finite")
    return values
