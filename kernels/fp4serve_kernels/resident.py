"""Checking weights, and making them resident on a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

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
from fp4serve_kernels.untraced import untraced
from fp4serve_kernels.weights import (
    CHUNK_DEPTH,
    DESCRIPTOR_BYTES,
    BorrowedWeights,
    Layout,
    PreparedWeights,
    WeightSpec,
    storage_bytes,
)

_SLICE_BYTES = 256 << 20  # of codes in transit at once, beside the resident copy


@dataclass(frozen=True)
class WeightSet:
    """Checked weights, row-major, wherever the caller keeps them."""

    codes: Tensor  # uint8 [E, N, K/2]
    scales: Tensor  # uint8 [E, N, K/16]
    global_scales: Tensor  # float32 [E, 2]: for the columns before `split`, and from it on
    split: int
    bias: Tensor | None  # float32 [E, N]

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, n, half_k = self.codes.shape
        return experts, n, 2 * half_k


@untraced
def prepare(
    w: NVFP4Tensor,
    device: torch.device | str = "auto",
    *,
    bias: Tensor | None = None,
    kernel: str | None = None,
) -> PreparedWeights:
    """Check weights and copy them into the layout that the device's kernels read.

    On a GPU, the first call tests the kernels, and the first with each shape times them. Both
    results are cached on disk.

    Args:
        w: [E, N, K], or [N, K] for one expert.
        device: "auto" is the GPU that `w` is on, else the current GPU, else the CPU.
        bias: [E, N], added in float32 before the result is rounded.
        kernel: the kernel or backend to run calls on, instead of the fastest for each.
    """
    if not isinstance(kernel, str | None):
        raise TypeError(f"kernel must be a name, not {describe(kernel)}")
    checked = check_weights(w, bias)
    target = devices.resolve_device(w.device if device == "auto" and w.data.is_cuda else device)
    return make_ready(checked, target, kernel)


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
    return WeightSet(
        codes=w.data.reshape(experts, n, -1),
        scales=w.scales.view(torch.uint8).reshape(experts, n, -1),
        global_scales=global_scales.reshape(-1, 1).expand(experts, 2),
        split=n,
        bias=bias,
    )


def make_ready(source: WeightSet, device: torch.device, kernel: str | None) -> PreparedWeights:
    """Blocks until the weights are resident, so that any stream may use them."""
    weights = make_resident(source, device, kernel)
    if device.type == "cuda":
        chooser.tune(weights)
        torch.cuda.current_stream(device).synchronize()
    return weights


def make_resident(
    source: WeightSet, device: torch.device, kernel: str | None = None
) -> PreparedWeights:
    """On a GPU, the result is ready for work on the current stream."""
    return lay_out(source, device, lineup(device, kernel).layout, kernel)


def lay_out(
    source: WeightSet, device: torch.device, layout: Layout, kernel: str | None = None
) -> PreparedWeights:
    spec = WeightSpec(*source.shape, source.split, int(source.bias is not None), int(layout))
    storage = torch.empty(storage_bytes(spec), dtype=torch.uint8, device=device)
    weights = PreparedWeights(storage, spec, kernel)

    weights.sections.global_scales.view(torch.float32).copy_(source.global_scales.flatten())
    if source.bias is not None:
        weights.sections.bias.view(torch.float32).copy_(source.bias.flatten())
    write = _write_blocked if layout == Layout.BLOCKED else library.pack
    step = max(1, _SLICE_BYTES // source.codes[0].numel())
    for first in range(0, spec.experts, step):
        codes, scales = source.codes[first : first + step], source.scales[first : first + step]
        write(weights, first, codes.to(device).contiguous(), scales.to(device).contiguous())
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


def _write_blocked(weights: PreparedWeights, first: int, codes: Tensor, scales: Tensor) -> None:
    experts, n, k = weights.shape
    chosen = slice(first, first + len(codes))
    padded = weights.sections.codes.view(experts, n, formats.round_up(k, CHUNK_DEPTH) // 2)[chosen]
    padded[..., : k // 2] = codes
    padded[..., k // 2 :] = 0
    weights.sections.scales.view(experts, -1)[chosen] = formats.to_blocked(scales).flatten(1)
