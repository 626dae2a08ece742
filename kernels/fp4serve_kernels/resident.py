"""Checking weights, and making them resident on a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_kernels import chooser, devices, formats
from fp4serve_kernels.checks import (
    MAX_EXTENT,
    MAX_GROUPS,
    check_block_scales,
    check_global_scales,
    refuse_any,
)
from fp4serve_kernels.lineup import lineup
from fp4serve_kernels.native import library
from fp4serve_kernels.tensor import NVFP4Tensor, describe
from fp4serve_kernels.weights import (
    CHUNK_DEPTH,
    DESCRIPTOR_BYTES,
    BorrowedWeights,
    Layout,
    PreparedWeights,
    WeightSpec,
    storage_bytes,
)

_SLICE_BYTES = 64 << 20  # of codes in transit at once, beside the resident copy
_COPY_BYTES = 1 << 20


class Part(NamedTuple):
    codes: Tensor  # uint8 [E, N, K/2]
    scales: Tensor  # uint8 [E, N, K/16]
    global_scales: Tensor  # float32 [E]
    bias: Tensor | None  # float32 [E, N]


@dataclass(frozen=True)
class WeightSet:
    """Checked weights, row-major, wherever the caller keeps them."""

    parts: tuple[Part, ...]  # one; or two, such as gate and up, that follow each other along N

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, _, half_k = self.parts[0].codes.shape
        return experts, sum(part.codes.shape[1] for part in self.parts), 2 * half_k

    def spec(self, layout: Layout) -> WeightSpec:
        has_bias = any(part.bias is not None for part in self.parts)
        return WeightSpec(*self.shape, self.parts[0].codes.shape[1], int(has_bias), int(layout))


def check_weight_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """[E, N, K] of a weight set, or of one matrix."""
    if len(shape) not in (2, 3) or not all(0 < extent <= MAX_EXTENT for extent in shape):
        raise ValueError(f"weights must be a non-empty [E, N, K] or [N, K], not {list(shape)}")
    experts, n, k = (1, *shape)[-3:]
    if experts > MAX_GROUPS:
        raise ValueError(f"weights have {experts} experts, and the limit is {MAX_GROUPS}")
    return experts, n, k


def check_weights(w: object, bias: object = None) -> WeightSet:
    if not isinstance(w, NVFP4Tensor):
        raise TypeError(f"weights must be an NVFP4Tensor, not {describe(w)}: see quantize()")
    experts, n, _ = check_weight_shape(w.shape)
    check_block_scales(w.scales, "weights.scales", allow_nan=False)
    global_scales = torch.as_tensor(w.global_scale, dtype=torch.float32)
    check_global_scales(global_scales, "weights.global_scale")
    if bias is not None:
        if not isinstance(bias, Tensor) or not bias.is_floating_point():
            raise TypeError(f"bias must be a floating-point tensor, not {describe(bias)}")
        if bias.shape != w.shape[:-1]:
            raise ValueError(f"bias has shape {list(bias.shape)}, not {list(w.shape[:-1])}")
        bias = bias.detach().float()
        refuse_any(~bias.isfinite(), bias, "bias", "a bias must be finite")
        bias = bias.reshape(experts, n)
    part = Part(
        codes=w.data.reshape(experts, n, -1),
        scales=w.scales.view(torch.uint8).reshape(experts, n, -1),
        global_scales=global_scales.reshape(-1).expand(experts),
        bias=bias,
    )
    return WeightSet((part,))


def make_ready(
    source: WeightSet, device: torch.device, kernel: str | None, batch_invariant: bool
) -> PreparedWeights:
    """Blocks until the weights are resident, so that any stream may use them."""
    weights = make_resident(source, device, kernel, batch_invariant)
    if device.type == "cuda":
        chooser.tune(weights)
        torch.cuda.current_stream(device).synchronize()
    return weights


def make_resident(
    source: WeightSet,
    device: torch.device,
    kernel: str | None = None,
    batch_invariant: bool = False,
) -> PreparedWeights:
    """On a GPU, the result is ready for work on the current stream."""
    return lay_out(source, device, lineup(device, kernel).layout, kernel, batch_invariant)


def lay_out(
    source: WeightSet,
    device: torch.device,
    layout: Layout,
    kernel: str | None = None,
    batch_invariant: bool = False,
) -> PreparedWeights:
    spec, parts = source.spec(layout), source.parts
    storage = torch.empty(storage_bytes(spec), dtype=torch.uint8, device=device)
    weights = PreparedWeights(storage, spec, kernel, batch_invariant)

    halves = _joined([part.global_scales[:, None] for part in parts], device)
    weights.sections.global_scales.view(torch.float32).view(-1, 2).copy_(halves)
    if spec.has_bias:
        biases = [torch.zeros(p.codes.shape[:2]) if p.bias is None else p.bias for p in parts]
        weights.sections.bias.view(torch.float32).copy_(_joined(biases, device).flatten())
    write = _write_blocked if layout == Layout.BLOCKED else library.pack
    step = max(1, _SLICE_BYTES // (spec.n * spec.k // 2))
    for first in range(0, spec.experts, step):
        codes = _joined([part.codes[first : first + step] for part in parts], device)
        scales = _joined([part.scales[first : first + step] for part in parts], device)
        write(weights, first, codes, scales)
    if devices.gpu_of(device):
        library.describe([weights], weights.sections.descriptor)
    return weights


def borrow(sets: Sequence[tuple[Tensor, Tensor]]) -> list[BorrowedWeights]:
    """Describe codes [E, N, K/2] and their 128x4 scales where they lie on a GPU, unchecked."""
    descriptors = sets[0][0].new_empty((len(sets), DESCRIPTOR_BYTES), dtype=torch.uint8)
    borrowed = []
    for descriptor, (codes, scales) in zip(descriptors, sets, strict=True):
        experts, n, k = check_weight_shape((*codes.shape[:2], 2 * codes.shape[2]))
        spec = WeightSpec(experts, n, k, split=n, has_bias=0, layout=Layout.BLOCKED)
        borrowed.append(BorrowedWeights(descriptor, spec, codes=codes, scales=scales))
    library.describe(borrowed, descriptors)
    return borrowed


def _joined(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    moved = [_moved(part, device) for part in parts]
    return (torch.cat(moved, dim=1) if len(moved) > 1 else moved[0]).contiguous()


def _moved(part: Tensor, device: torch.device) -> Tensor:
    """One long copy from pageable memory would hold up other threads' copies until it ended."""
    if not part.is_cpu or device.type == "cpu" or part.nbytes <= _COPY_BYTES:
        return part.to(device)
    moved, step = (
        torch.empty(part.shape, dtype=part.dtype, device=device),
        _COPY_BYTES // part.itemsize,
    )
    for to, source in zip(moved.view(-1).split(step), part.reshape(-1).split(step), strict=True):
        to.copy_(source)
    return moved


def _write_blocked(weights: PreparedWeights, first: int, codes: Tensor, scales: Tensor) -> None:
    experts, n, k = weights.shape
    chosen = slice(first, first + len(codes))
    padded = weights.sections.codes.view(experts, n, formats.round_up(k, CHUNK_DEPTH) // 2)[chosen]
    padded[..., : k // 2] = codes
    padded[..., k // 2 :] = 0
    weights.sections.scales.view(experts, -1)[chosen] = formats.to_blocked(scales).flatten(1)
