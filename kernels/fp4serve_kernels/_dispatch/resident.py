"""Makes weights resident on a device, in the layout that its kernels read."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from fp4serve_kernels._dispatch import selector
from fp4serve_kernels._dispatch.available import available_kernels
from fp4serve_kernels._native import library
from fp4serve_kernels._nvfp4 import formats
from fp4serve_kernels._operands.weights import (
    CHUNK_DEPTH,
    DESCRIPTOR_BYTES,
    BorrowedWeights,
    Layout,
    PreparedWeights,
    WeightSet,
    WeightSpec,
    check_weight_shape,
    storage_bytes,
)
from fp4serve_kernels._utils import devices

_SLICE_BYTES = 64 << 20  # At most this many bytes of codes are staged at once.
_COPY_BYTES = 1 << 20


def prepare_and_tune(
    source: WeightSet, device: torch.device, kernel: str | None, batch_invariant: bool
) -> PreparedWeights:
    """Block until any stream may use the weights."""
    weights = prepare_weights(source, device, kernel, batch_invariant)
    if device.type == "cuda":
        selector.tune(weights)
        torch.cuda.current_stream(device).synchronize()
    return weights


def prepare_weights(
    source: WeightSet,
    device: torch.device,
    kernel: str | None = None,
    batch_invariant: bool = False,
) -> PreparedWeights:
    """On a GPU, the result is ready for work on the current stream."""
    weights = repack(source, device, available_kernels(device, kernel).layout)
    return dataclasses.replace(weights, kernel=kernel, batch_invariant=batch_invariant)


def repack(source: WeightSet, device: torch.device, layout: Layout) -> PreparedWeights:
    spec = source.spec(layout)
    parts = source.parts
    storage = torch.empty(storage_bytes(spec), dtype=torch.uint8, device=device)
    weights = PreparedWeights(storage, spec)

    halves = _concatenate([part.global_scales[:, None] for part in parts], device)
    weights.sections.global_scales.view(torch.float32).view(-1, 2).copy_(halves)
    if spec.has_bias:
        biases = [torch.zeros(p.codes.shape[:2]) if p.bias is None else p.bias for p in parts]
        weights.sections.bias.view(torch.float32).copy_(_concatenate(biases, device).flatten())
    write = _write_blocked if layout == Layout.BLOCKED else library.repack_fragments
    step = max(1, _SLICE_BYTES // (spec.n * spec.k // 2))
    for first in range(0, spec.experts, step):
        codes = _concatenate([part.codes[first : first + step] for part in parts], device)
        scales = _concatenate([part.scales[first : first + step] for part in parts], device)
        write(weights, first, codes, scales)
    if devices.gpu_of(device):
        library.write_descriptors([weights], weights.sections.descriptor)
    return weights


def borrow(sets: Sequence[tuple[Tensor, Tensor]]) -> list[BorrowedWeights]:
    """Describe codes [E, N, K/2] and their 128x4 scales in place on a GPU, without checks."""
    descriptors = sets[0][0].new_empty((len(sets), DESCRIPTOR_BYTES), dtype=torch.uint8)
    borrowed = []
    for descriptor, (codes, scales) in zip(descriptors, sets, strict=True):
        experts, n, k = check_weight_shape((*codes.shape[:2], 2 * codes.shape[2]))
        spec = WeightSpec(experts, n, k, split=n, has_bias=0, layout=Layout.BLOCKED)
        borrowed.append(BorrowedWeights(descriptor, spec, codes=codes, scales=scales))
    library.write_descriptors(borrowed, descriptors)
    return borrowed


def _concatenate(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    moved = [_to_device(part, device) for part in parts]
    return (torch.cat(moved, dim=1) if len(moved) > 1 else moved[0]).contiguous()


def _to_device(part: Tensor, device: torch.device) -> Tensor:
    """Copy in pieces, since one long copy from pageable memory blocks other threads' copies."""
    if not part.is_cpu or device.type == "cpu" or part.nbytes <= _COPY_BYTES:
        return part.to(device)
    moved = torch.empty(part.shape, dtype=part.dtype, device=device)
    step = _COPY_BYTES // part.itemsize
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
