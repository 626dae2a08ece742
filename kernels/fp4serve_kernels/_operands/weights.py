"""A resident weight set: one allocation, and the sections that it is cut into."""

import enum
import functools
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from fp4serve_kernels._nvfp4.formats import BLOCK, blocked_shape, round_up

CHUNK_DEPTH = 64  # both layouts pad K to this
_STRIP_ROWS = 32
DESCRIPTOR_BYTES = 384
_ALIGNMENT = 256


class Layout(enum.IntEnum):
    """See csrc/weights.cuh."""

    BLOCKED = 0
    FRAGMENTS = 1


class WeightSpec(NamedTuple):
    """Only integers, so that it can be the argument of a torch op."""

    experts: int
    n: int
    k: int
    split: int  # the first column that takes an expert's second global scale
    has_bias: int
    layout: int


class WeightDesc(NamedTuple):
    """Weight sets with the same desc are launched in the same way."""

    device: torch.device
    spec: WeightSpec
    kernel: str | None
    batch_invariant: bool


class Sections(NamedTuple):
    """Byte views of the storage. A section that is not needed is empty."""

    descriptor: Tensor  # what a GPU kernel reads first: the tensor maps, and the addresses below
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
    """Where each section starts, and then where the storage ends."""
    return [0, *accumulate(round_up(size, _ALIGNMENT) for size in section_bytes(spec))]


@functools.lru_cache(maxsize=1024)
def codes_offset(spec: WeightSpec) -> int:
    return _offsets(spec)[Sections._fields.index("codes")]


def storage_bytes(spec: WeightSpec) -> int:
    return _offsets(spec)[-1]


@dataclass(frozen=True, eq=False, repr=False)
class PreparedWeights:
    """Weights in the layout that a device's kernels read. Made by `prepare`, and never changed.

    Of its attributes, `shape`, `device`, `nbytes` and `batch_invariant` are public.
    """

    storage: Tensor
    spec: WeightSpec
    kernel: str | None = None  # if set, it runs every call that it can
    batch_invariant: bool = False  # a row's bits do not depend on the other rows of its call
    device: torch.device = field(init=False)
    desc: WeightDesc = field(init=False)

    def __post_init__(self) -> None:
        desc = WeightDesc(self.storage.device, self.spec, self.kernel, self.batch_invariant)
        object.__setattr__(self, "device", desc.device)
        object.__setattr__(self, "desc", desc)

    @property
    def shape(self) -> torch.Size:
        """[E, N, K]."""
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
    """A caller's tensors in the blocked layout, with global scale 1. Owns only a descriptor."""

    codes: Tensor
    scales: Tensor

    @functools.cached_property
    def sections(self) -> Sections:
        nothing = self.storage[:0]
        return Sections(self.storage, nothing, nothing, self.scales, self.codes)
