"""Describes weights, both resident and as the caller gave them."""

import enum
import functools
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from fp4serve_kernels._nvfp4.formats import BLOCK, blocked_shape, round_up
from fp4serve_kernels._nvfp4.tensor import (
    MAX_EXTENT,
    MAX_GROUPS,
    NVFP4Tensor,
    check_block_scales,
    check_global_scales,
    describe,
    refuse_any,
)

CHUNK_DEPTH = 64  # Both layouts pad K to a multiple of this.
_STRIP_ROWS = 32
DESCRIPTOR_BYTES = 384
_ALIGNMENT = 256


class Layout(enum.IntEnum):
    """See csrc/common/weights.cuh."""

    BLOCKED = 0
    FRAGMENTS = 1


class WeightSpec(NamedTuple):
    """It holds only integers, so that it can be an argument of a torch op."""

    experts: int
    n: int
    k: int
    split: int  # Columns from here on use the expert's second global scale.
    has_bias: int
    layout: int


class WeightDesc(NamedTuple):
    """Weights with equal descriptions share their launch plans."""

    device: torch.device
    spec: WeightSpec
    kernel: str | None
    batch_invariant: bool


class Sections(NamedTuple):
    """These are byte views of the storage. An unused one is empty."""

    descriptor: Tensor  # It holds the tensor maps and the other sections' addresses.
    global_scales: Tensor  # float32 [E, 2]
    bias: Tensor  # float32 [E, N]
    scales: Tensor
    codes: Tensor


def section_bytes(spec: WeightSpec) -> tuple[int, ...]:
    experts, n, k = spec.experts, spec.n, round_up(spec.k, CHUNK_DEPTH)
    if spec.layout == Layout.BLOCKED:
        height, width = blocked_shape(n, k // BLOCK)
        scales, codes = height * width, n * k // 2
    else:
        scales, codes = 0, round_up(n, _STRIP_ROWS) * (k // 2 + k // BLOCK)
    per_expert = (8, 4 * n * spec.has_bias, scales, codes)
    return (DESCRIPTOR_BYTES, *(experts * size for size in per_expert))


def _offsets(spec: WeightSpec) -> list[int]:
    """The last offset is the end of the storage."""
    return [0, *accumulate(round_up(size, _ALIGNMENT) for size in section_bytes(spec))]


@functools.lru_cache(maxsize=1024)  # A multi-problem launch needs this for each problem.
def codes_offset(spec: WeightSpec) -> int:
    return _offsets(spec)[Sections._fields.index("codes")]


def storage_bytes(spec: WeightSpec) -> int:
    return _offsets(spec)[-1]


@dataclass(frozen=True, eq=False, repr=False)
class PreparedWeights:
    """Immutable weights in the layout that a device's kernels read. `prepare` makes them.

    Of its attributes, `shape`, `device`, `nbytes` and `batch_invariant` are public.
    """

    storage: Tensor
    spec: WeightSpec
    kernel: str | None = None  # If set, this kernel runs every call that it can.
    batch_invariant: bool = False  # If set, a row's bits do not depend on the other rows.
    device: torch.device = field(init=False)
    desc: WeightDesc = field(init=False)

    def __post_init__(self) -> None:
        desc = WeightDesc(self.storage.device, self.spec, self.kernel, self.batch_invariant)
        object.__setattr__(self, "device", desc.device)
        object.__setattr__(self, "desc", desc)

    @property
    def shape(self) -> torch.Size:
        """The shape is [E, N, K]."""
        return torch.Size(self.spec[:3])

    @property
    def nbytes(self) -> int:
        return self.storage.numel()

    @functools.cached_property
    def sections(self) -> Sections:
        spans = zip(_offsets(self.spec), section_bytes(self.spec), strict=False)
        return Sections(*(self.storage[start : start + size] for start, size in spans))

    # The descriptor holds addresses, so a copy of the storage would point into the original.
    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("PreparedWeights cannot be saved: save the NVFP4Tensor, and prepare it")

    def __repr__(self) -> str:
        return f"PreparedWeights(shape={list(self.shape)}, device={self.device})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BorrowedWeights(PreparedWeights):
    """These weights own only a descriptor, which points at the caller's blocked tensors."""

    codes: Tensor
    scales: Tensor

    @functools.cached_property
    def sections(self) -> Sections:
        nothing = self.storage[:0]
        return Sections(self.storage, nothing, nothing, self.scales, self.codes)


class WeightPart(NamedTuple):
    codes: Tensor  # uint8 [E, N, K/2]
    scales: Tensor  # uint8 [E, N, K/16]
    global_scales: Tensor  # float32 [E]
    bias: Tensor | None  # float32 [E, N]


@dataclass(frozen=True)
class WeightSet:
    """These weights are checked and row-major, but not yet resident."""

    parts: tuple[WeightPart, ...]  # Two parts, such as gate and up, are concatenated along N.

    def __post_init__(self) -> None:
        # The kernels look up one global scale for each run of 16 columns.
        assert len(self.parts) == 1 or self.parts[0].codes.shape[1] % BLOCK == 0

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, _, half_k = self.parts[0].codes.shape
        return experts, sum(part.codes.shape[1] for part in self.parts), 2 * half_k

    def spec(self, layout: Layout) -> WeightSpec:
        has_bias = any(part.bias is not None for part in self.parts)
        return WeightSpec(*self.shape, self.parts[0].codes.shape[1], int(has_bias), int(layout))


def check_weight_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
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
    part = WeightPart(
        codes=w.data.reshape(experts, n, -1),
        scales=w.scales.view(torch.uint8).reshape(experts, n, -1),
        global_scales=global_scales.reshape(-1).expand(experts),
        bias=bias,
    )
    return WeightSet((part,))
